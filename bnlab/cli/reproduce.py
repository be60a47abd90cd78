from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish


def command(
    cases: Annotated[
        list[str] | None, typer.Argument(help="sofie, marabou, daphne, paddle or a full name. Default: all.")
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="cuda, emulator or cpu; repeat for more. Default: all that work.")
    ] = None,
    cudnn: Annotated[
        Path | None, typer.Option(help="The cuDNN library that the Paddle case calls, such as an old one.")
    ] = None,
    budget_mb: Annotated[
        float, typer.Option(min=0, help="GPU memory for the search for cuDNN's largest batch. 0 skips it.")
    ] = 512,
    as_json: JsonOption = False,
) -> None:
    """Build, export, generate and run the published cases, and compare with their numbers."""
    from bnlab.reproduce import reproduce

    finish(reproduce(cases or (), backend or (), cudnn=cudnn, budget_mb=budget_mb), as_json)
