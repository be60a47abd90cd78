"""`bnlab compare`."""

from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish


def command(
    actual: Annotated[Path, typer.Argument(help="A .npy, .npz or ONNX .pb file, or a folder of them.")],
    expected: Annotated[Path, typer.Argument(help="The same, with the right values.")],
    rtol: Annotated[float | None, typer.Option(help="Allow atol + rtol * |expected|.")] = None,
    atol: Annotated[float | None, typer.Option(help="Without either, only rounding is allowed.")] = None,
    channel_axis: Annotated[int, typer.Option(help="-1 for channels last.")] = 1,
    as_json: JsonOption = False,
) -> None:
    """Compare saved arrays, and say where and how they differ. NaN never passes."""
    from bnlab.verify.comparing.compare import compare

    finish(compare(actual, expected, rtol=rtol, atol=atol, channel_axis=channel_axis), as_json)
