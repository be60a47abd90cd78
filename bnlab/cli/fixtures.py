"""`bnlab fixtures`."""

from pathlib import Path
from typing import Annotated

import typer

from bnlab.cli.suite_options import Budget, Convention, Dtypes, Mode, Ranks, given, split
from bnlab.errors import InputError


def command(
    directory: Annotated[Path | None, typer.Argument(help="The folder to write to.")] = None,
    format: Annotated[str, typer.Option(help="onnx (backend-test layout), npz or header (C++).")] = "onnx",
    mode: Mode = "inference",
    case: Annotated[str | None, typer.Option(help="One case of the suite, or a published case.")] = None,
    list_names: Annotated[bool, typer.Option("--list", help="Print the names of the suite's cases.")] = False,
    dtypes: Dtypes = None,
    ranks: Ranks = None,
    budget: Budget = None,
    convention: Convention = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
) -> None:
    """Write test inputs, expected outputs and tolerances for another engine's tests."""
    from bnlab.verify.suite.fixtures import fixture_names, write_fixtures

    options = given(dtypes=split(dtypes), ranks=split(ranks, int), budget=budget, convention=convention)
    if list_names:
        print("\n".join(fixture_names(mode, **options)))
    elif directory is None:
        raise InputError("Name the folder to write to, or pass --list.")
    else:
        files = write_fixtures(directory, format=format, mode=mode, case=case, overwrite=force, **options)
        print(f"Wrote {len(files)} file{'s' * (len(files) != 1)} in {directory}.")
