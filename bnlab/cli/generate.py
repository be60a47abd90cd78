"""`bnlab generate`"""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

import bnlab
from bnlab.cli import JsonOption, finish
from bnlab.graph.file_check import check_file
from bnlab.show import Document, Report, Table


@dataclass(frozen=True)
class Written(Report):
    files: list[Path]
    session: str
    tensors: dict[str, str]
    check: str
    ok: bool = field(default=True, repr=False)

    def document(self) -> Document:
        return Document(
            f"Wrote {self.session}",
            *map(str, self.files),
            Table(["parameter", "tensor in the model"], list(self.tensors.items())),
            "To build and run its self-check:",
            self.check,
        )


def command(
    model: Annotated[Path, typer.Argument(help="The ONNX file.")],
    directory: Annotated[Path | None, typer.Argument(help="Where to write.  [default: generated]")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same as DIRECTORY.")] = None,
    target: Annotated[str, typer.Option(help="cuda or cpp.")] = "cuda",
    name: Annotated[
        str | None, typer.Option(help="Of the files and namespace.  [default: the model's]")
    ] = None,
    weights: Annotated[str, typer.Option(help="embed, file, or auto to embed up to 256 KiB.")] = "auto",
    fuse: Annotated[bool, typer.Option(help="Fuse nodes into one kernel where possible.")] = True,
    plain: Annotated[bool, typer.Option("--plain", help="Use simple kernels, one for each node.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that were edited, or are another model's.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a header with a Session class, and a self-checking main. They build without Python or bnlab."""
    if directory and output:
        raise typer.BadParameter("Name the folder once: as DIRECTORY or with --output.")
    check_file(model)  # before the slow imports
    folder = (directory or output or Path("generated")).absolute()
    made = bnlab.generate(
        model, folder, target=target, name=name, weights=weights, fuse=fuse, plain=plain, overwrite=force
    )
    compiler = ["nvcc", "-arch=native"] if target == "cuda" else ["c++", "-march=native"]
    program = str(made.main.with_suffix(""))
    build = [*compiler, "-std=c++17", "-O2", str(made.main), "-o", program]
    run = [program, *([str(made.weights)] if made.weights else [])]
    tensors = {f"input{i}": name for i, name in enumerate(made.inputs)}
    tensors |= {f"output{i}": name for i, name in enumerate(made.outputs)}
    files = [path for path in (made.header, made.main, made.weights) if path]
    check = f"{shlex.join(build)} && {shlex.join(run)}"
    finish(Written(files, f"{made.namespace}::Session", tensors, check), as_json)
