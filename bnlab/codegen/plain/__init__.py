"""The kernels that a student would write: one step for each node, and one thread for each result.

They share no kernel text with the tuned ones, so the tests use them as a second opinion.
"""

from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import Context
from bnlab.codegen.operators.work import Softmax, Train, Work
from bnlab.codegen.plain import windows  # noqa: F401 (it registers its kernels)
from bnlab.codegen.plain.kernels import launches
from bnlab.codegen.program import Strategy

_SHARES: dict[type[Work], str] = {Softmax: "row", Train: "channel, and then for each result"}


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    """`group` is the work of one node."""
    share = _SHARES.get(type(group.head), "result")
    why = f"one thread for each {share}" if context.target == "cuda" else "one loop for each axis"
    return (Strategy("plain", why, tuple(launches(group.head, group, context))),)
