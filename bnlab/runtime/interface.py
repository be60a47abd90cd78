"""What a back end provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from bnlab.codegen.program import Program, Target
from bnlab.runtime.arrays.libraries import Dims, Kind


@dataclass(frozen=True)
class Bound:
    """A program, ready for one set of sizes.

    `run` takes a pointer for each input and output, then the reals. It raises, or returns a
    status that `fail` turns into an error if it is not zero. With `pack`, it takes what that makes of them.
    """

    program: Program
    run: Callable[..., int | None]
    fail: Callable[[int], None] | None = None
    pack: Callable[..., Any] | None = None


class Backend(Protocol):
    name: str
    target: Target

    def workplace(self, kind: Kind) -> Kind:
        """The kind of array that it computes on when given this kind."""

    def facts(self, kind: Kind) -> dict[str, int]:
        """The values of the device's symbols."""

    def pointer(self, kind: Kind, order: Dims) -> Callable[[Any], Any]:
        """Turns an array that is dense in `order` into what `run` takes."""

    def bind(
        self, program: Program, symbols: Mapping[str, int], kind: Kind, strategy: str | None
    ) -> Bound: ...
