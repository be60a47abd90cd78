from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish
from bnlab.errors import InputError
from bnlab.graph.file_check import check_file


def command(
    model: Annotated[Path, typer.Argument(help="The ONNX file. It is never changed.")],
    target: Annotated[Path | None, typer.Argument(help="Where to write. Default: MODEL.folded.onnx.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same as TARGET.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Fold BatchNorm into the Conv, Gemm or MatMul beside it, and say what was left and why."""
    check_file(model)  # before the slow imports
    from bnlab.folding.fold import fold
    from bnlab.graph import files
    from bnlab.graph.load import files_of

    if target and output:
        raise InputError("The output is named twice. Give either TARGET or --output.")
    path = target or output or model.parent / f"{model.stem}.folded.onnx"
    if path.exists() and any(file.exists() and path.samefile(file) for file in files_of(model)):
        raise InputError(f"Writing '{path}' would overwrite the input model. Choose another output file.")
    folded, report = fold(model, report=True)
    files.write(folded, path)
    finish(replace(report, path=str(path)), as_json)
