from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish
from bnlab.errors import InputError
from bnlab.graph.file_check import check_file


def command(
    a: Annotated[Path, typer.Argument(help="The ONNX file that is taken to be right.")],
    b: Annotated[Path, typer.Argument(help="The ONNX file to compare with it.")],
    inputs: Annotated[
        list[str],
        typer.Option("--inputs", "--input", "-i", help="A .npy, .npz or .pb file, a folder, or NAME=FILE."),
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Further inputs.")] = None,
    compiled: Annotated[
        str | None, typer.Option(metavar="BACKEND", help="Compile B, for cpu, emulator or cuda.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Save a plot of error against depth to this PNG, SVG or PDF file.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Save the first wrong layer and its inputs in this folder.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run two ONNX models on the same inputs, and say which layer differs first, and why."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Can't save a picture as '{plot}'. Name a .png, .svg or .pdf file.")
    for path in (a, b):
        check_file(path)  # before the slow imports
    from bnlab.cli.inputs import read_inputs
    from bnlab.graph.load import load
    from bnlab.model import compile
    from bnlab.verify.models.diff import diff

    arrays = read_inputs([*inputs, *(more or ())], [value.name or "" for value in load(a).graph.inputs])
    report = diff(a, compile(b, backend=compiled) if compiled else b, arrays)
    if plot:
        report.plot().savefig(plot)
    if save and report.first is not None:
        report.save(save)
    finish(report, as_json)
