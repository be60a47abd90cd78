"""Progress bars, for the places that can redraw a line."""

import sys
from collections.abc import Iterable
from typing import Any


def progress_bar(items: Iterable[Any] = (), *, show: bool = True, **options: Any) -> Any:
    """A `tqdm` on stderr, drawn only in a terminal or a notebook, and gone when it ends."""
    from tqdm import tqdm

    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel.", "google.colab."))
    # tqdm's None means: only on a terminal.
    disable = True if not show else False if in_notebook else None
    return tqdm(items, disable=disable, file=sys.stderr, leave=False, **options)
