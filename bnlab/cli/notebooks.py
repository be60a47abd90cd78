import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish
from bnlab.errors import InputError
from bnlab.show import Document, Report, Table
from bnlab.zoo import data_path

_STATES = {"written": "written", "current": "already there", "kept": "yours differs, and was kept"}


@dataclass(frozen=True)
class Copied(Report):
    folder: Path
    notebooks: dict[str, str]
    ok: bool = True

    def document(self) -> Document:
        kept = "kept" in self.notebooks.values()
        return Document(
            f"The course is in {self.folder}",
            Table(["notebook", ""], [[name, _STATES[state]] for name, state in self.notebooks.items()]),
            "For a fresh copy of a notebook, move yours away and run this again." if kept else None,
            f"Open it with: jupyter lab {shlex.quote(str(self.folder))}",
        )


def command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")],
    as_json: JsonOption = False,
) -> None:
    """Copy the course into a folder. A file that is already there is never overwritten."""
    sources = sorted(data_path("notebooks").glob("*.ipynb"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        states = {source.name: _copy(source.read_bytes(), directory / source.name) for source in sources}
    except OSError as error:
        raise InputError(
            f"Can't write the course into '{directory}': {error.strerror}. Name a folder you can write to."
        ) from error
    finish(Copied(directory.absolute(), states), as_json)


def _copy(content: bytes, target: Path) -> str:
    try:
        file = target.open("xb")
    except FileExistsError:
        return "current" if target.is_file() and target.read_bytes() == content else "kept"
    try:
        with file:
            file.write(content)
    except BaseException:
        target.unlink()  # or the next run would take half a file for the user's edit
        raise
    return "written"
