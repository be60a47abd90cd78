"""Sliders for a plot, over a picture that readers with no live kernel still see."""

import inspect
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any


def sliders(draw: Callable[..., Any], **choices: Sequence[Any]) -> None:
    """Show the figure `draw(**values)`, and a slider over each keyword's choices that redraws it.

    A slider starts at `draw`'s default for its keyword, or else at its first choice.
    """
    parameters = inspect.signature(draw).parameters
    options = {name: list(values) for name, values in choices.items()}
    start = {
        name: parameters[name].default if parameters[name].default in values else values[0]
        for name, values in options.items()
    }
    picture = draw(**start)
    if find_spec("ipywidgets") is None:  # a plain script, with nowhere to show it
        return
    import ipywidgets
    from IPython.display import display

    controls = {
        name: ipywidgets.SelectionSlider(
            options=[(f"{value:g}" if isinstance(value, float) else str(value), value) for value in values],
            value=start[name],
            description=name,
            continuous_update=False,
        )
        for name, values in options.items()
    }
    display(ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}))
    # The picture is an ordinary output, updated in place, so it is saved with the notebook.
    shown = display(picture, display_id=True)

    def redraw(change: object) -> None:
        shown.update(draw(**{name: control.value for name, control in controls.items()}))

    for control in controls.values():
        control.observe(redraw, "value")
