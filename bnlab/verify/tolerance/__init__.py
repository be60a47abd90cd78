"""The error that rounding can explain."""

from bnlab.verify.tolerance.from_inputs import LONG, allowed, growth, roundoff

__all__ = ["LONG", "allowed", "growth", "roundoff"]
