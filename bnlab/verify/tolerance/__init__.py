"""Every tolerance by which bnlab judges a result. docs/tolerances.md derives them.

- `from_inputs` bounds the error of one BatchNorm whose inputs are known: `check`, `fixtures`, saved runs.
- `from_outputs` needs only the two results: `compare`, and the outputs in `audit` and `export`.
- `for_models` holds what `audit` and `export` allow beyond that, for a layer or a whole network.
"""

from bnlab.verify.tolerance.from_inputs import LONG, allowed, growth, roundoff

__all__ = ["LONG", "allowed", "growth", "roundoff"]
