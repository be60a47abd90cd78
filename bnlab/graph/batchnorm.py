"""What a BatchNormalization node means, in each opset.

| opset    | the mode comes from                          | parameters                           |
| up to 6  | `is_test`, whose default is training         | (C); (C, D1, ...) with `spatial=0`   |
| 7, 8     | the outputs: any beyond Y means training     | the same                             |
| 9 to 13  | the outputs                                  | (C)                                  |
| 14       | `training_mode`, whose default is inference  | (C); statistics may differ in type   |
| 15 on    | `training_mode`                              | (C); all three types may differ      |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from bnlab.errors import ModelError
from bnlab.graph.nodes import attributes, is_op, name_of, title

PARAMETERS = ("scale", "bias", "mean", "var")
# Attributes are float32, so the defaults are too.
DEFAULT_EPS = float(np.float32(1e-5))
DEFAULT_MOMENTUM = float(np.float32(0.9))


@dataclass(frozen=True)
class Spec:
    name: str
    opset: int
    mode: Literal["inference", "train"]
    eps: float
    momentum: float  # in ONNX's convention: the weight of the old value
    spatial: bool  # False: the node asks for one parameter per element of a sample
    meaning: str  # how the opset decides the mode

    def per_element(self, x: Sequence[Any] | None, parameters: Sequence[Sequence[Any] | None]) -> bool:
        """Check the parameters' shapes against x's, and say whether they are (C, D1, ...), not (C).

        Such a node is a plain one on x flattened to (N, C * D1 * ...). A shape may be None, and a size
        that is not an int matches anything. `spatial=0` with (C) parameters, as one exporter wrote it,
        is read as per channel.
        """
        if x is not None and len(x) == 0:
            raise ModelError(
                f"BatchNormalization node {self.name!r} has a scalar input. Give it rank 1 or more."
            )
        known = {role: tuple(s) for role, s in zip(PARAMETERS, parameters, strict=True) if s is not None}
        first = next(iter(known.values()), (None,))
        per_element = not self.spatial and len(first) > 1
        if x is None:
            wanted = first if per_element else (*first, None)[:1]
        elif per_element:
            wanted = tuple(x[1:])
        else:
            wanted = (x[1] if len(x) > 1 else 1,)
        for role, shape in known.items():
            if not (_match(shape, wanted) and _match(shape, first)):
                raise ModelError(
                    f"BatchNormalization node {self.name!r} has a {role} of shape {shape}, but needs "
                    f"{first if _match(shape, wanted) else wanted}"
                    f"{'' if x is None else f' for an input of shape {tuple(x)}'}. "
                    "Give each parameter one value per channel; channels are on axis 1."
                )
        return per_element


def gain(scale: Any, var: Any, eps: float) -> Any:
    """The factor `a` in y = a * (x - mean) + bias, in float64."""
    with np.errstate(all="ignore"):
        return np.asarray(scale, np.float64) / np.sqrt(np.asarray(var, np.float64) + eps)


def is_batch_norm(node: ir.Node | None) -> bool:
    return is_op(node, "BatchNormalization")


def parse(node: ir.Node, opset: int) -> Spec:
    """Read a node's attributes by the rules of `opset`."""
    attrs = {name: value for name, value in attributes(node).items() if value is not None}
    if len(node.inputs) != 5 or None in node.inputs or not node.outputs[0].name:
        raise ModelError(f"{title(node)} needs five inputs (x, scale, bias, mean, var) and an output.")
    outputs = sum(bool(value.name) for value in node.outputs)
    if opset < 7:
        train, cause = not attrs.get("is_test", 0), _setting(attrs, "is_test")
    elif opset < 14:
        train, cause = outputs > 1, "it has one output" if outputs == 1 else f"it has {outputs} outputs"
    else:
        train, cause = bool(attrs.get("training_mode", 0)), _setting(attrs, "training_mode")
    if not train and any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise ModelError(
            f"{title(node)} is in inference mode ({cause}), yet its statistics outputs are read. "
            "Only training mode has them: export the model again."
        )
    eps = float(attrs.get("epsilon", DEFAULT_EPS))
    spatial = opset > 8 or bool(attrs.get("spatial", 1))
    meaning = f"opset {opset}: {'training' if train else 'inference'}, since {cause}"
    return Spec(
        name=name_of(node),
        opset=opset,
        mode="train" if train else "inference",
        eps=eps,
        momentum=float(attrs.get("momentum", DEFAULT_MOMENTUM)),
        spatial=spatial,
        meaning=meaning if spatial else f"{meaning}; spatial=0 asks for parameters per element",
    )


def _setting(attrs: dict[str, Any], name: str) -> str:
    return f"{name}={attrs[name]}" if name in attrs else f"{name} is absent"


def _match(a: Sequence[Any], b: Sequence[Any]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(m == n for m, n in pairs if isinstance(m, int) and isinstance(n, int))
