from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish
from bnlab.errors import InputError
from bnlab.graph.file_check import check_file


def command(
    model: Annotated[Path, typer.Argument(help="The ONNX file.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--inputs", "--input", "-i", help="A .npy, .npz or .pb file, a folder, or NAME=FILE. Repeatable."
        ),
    ] = None,
    backend: Annotated[str, typer.Option(help="What runs the kernels: cpu, emulator or cuda.")] = "auto",
    plot: Annotated[
        Path | None, typer.Option(help="Save a picture of the layers to this PNG, SVG or PDF file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Look for BatchNorm faults in an ONNX model. With inputs, check each node on its real activations."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Can't save a picture as '{plot}'. Name a .png, .svg or .pdf file.")
    check_file(model)  # before the slow imports
    from bnlab.cli.inputs import read_inputs
    from bnlab.graph.load import load
    from bnlab.verify.models.audit import audit

    arrays = read_inputs(inputs, [value.name or "" for value in load(model).graph.inputs]) if inputs else None
    report = audit(model, arrays, backend=backend)
    if plot:
        report.plot().savefig(plot)
    finish(report, as_json)
