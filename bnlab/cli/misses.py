"""`bnlab misses`."""

from typing import Annotated

import typer

from bnlab.cli import JsonOption, finish
from bnlab.cli.suite_options import Convention, Eps, Mode, Momentum, given
from bnlab.errors import InputError


def command(
    tests: Annotated[
        list[str] | None,
        typer.Argument(
            help="Each test's saved inputs, or published cases by name. Default: all published cases."
        ),
    ] = None,
    mode: Mode = "inference",
    atol: Annotated[float | None, typer.Option(help="The test's absolute tolerance.")] = None,
    rtol: Annotated[float | None, typer.Option(help="The test's relative tolerance.")] = None,
    eps: Eps = None,
    momentum: Momentum = None,
    convention: Convention = None,
    as_json: JsonOption = False,
) -> None:
    """Say which known faults a test would let through. Exits with 1 if it misses any."""
    from bnlab.verify.misses import misses, published_misses
    from bnlab.zoo import CASES

    options = given(atol=atol, rtol=rtol, eps=eps, momentum=momentum, convention=convention)
    if all(test in CASES for test in tests or ()):
        if options:
            raise InputError("A published case has its own tolerance and settings. Leave the options out.")
        finish(published_misses(tests or ()), as_json)
    if atol is None and rtol is None:
        raise InputError("Give the test's tolerance with --atol, --rtol or both.")
    finish(misses(*tests or (), mode=mode, title=", ".join(tests or ()), **options), as_json)
