"""Shape arithmetic that keeps dynamic sizes symbolic, so that one trace serves every shape."""

from __future__ import annotations

from dataclasses import dataclass

from bnlab.codegen.expr import Size
from bnlab.codegen.operators.dims import lowest_terms


@dataclass(frozen=True)
class Ratio:
    """top / bottom, exactly. Neither is negative."""

    top: Size
    bottom: Size = 1

    @classmethod
    def of(cls, top: Size, bottom: Size) -> Ratio:
        return cls(*lowest_terms(top, bottom))
