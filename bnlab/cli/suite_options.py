"""Options that `check`, `fixtures` and `misses` share."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from bnlab.errors import InputError

Mode = Annotated[str, typer.Option(help="inference, train, backward, backward_eval or running.")]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtype", help="float32 (default), float64, float16, bfloat16.")
]
Ranks = Annotated[
    list[str] | None,
    typer.Option("--rank", help="Ranks of x. Default: 2,3,4,5, or those of them that a function takes."),
]
Budget = Annotated[int | None, typer.Option(help="The most elements in one array.")]
Convention = Annotated[str | None, typer.Option(help="Of running statistics: pytorch, onnx or daphne.")]
Eps = Annotated[float | None, typer.Option(help="For saved arrays. Default: the array eps, or 1e-5.")]
Momentum = Annotated[float | None, typer.Option(help="For saved arrays. Default: the array momentum.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def split(values: list[str] | None, convert: Callable[[str], Any] = str) -> list[Any] | None:
    """An option may be repeated, or hold a list with commas."""
    try:
        return [convert(item.strip()) for value in values for item in value.split(",")] if values else None
    except ValueError as error:
        raise InputError(
            f"Expected whole numbers, such as 2,4, but got {','.join(values or ())!r}."
        ) from error
