"""The activations that can be fused into a kernel. Their formulas are in templates/formulas.h."""

from dataclasses import dataclass
from typing import Literal

from bnlab.codegen.host import c_double


@dataclass(frozen=True)
class Activation:
    """`constants` is (alpha,) for leaky_relu and (low, high) for clip."""

    name: Literal["relu", "leaky_relu", "clip", "sigmoid", "tanh"]
    constants: tuple[float, ...] = ()

    def apply(self, value: str, real: str = "Real") -> str:
        """C for the activation of `value`, a scalar or a vector whose element type is `real`."""
        function = "hyperbolic_tangent" if self.name == "tanh" else self.name
        return f"{function}({', '.join([value, *(f'{real}({c_double(c)})' for c in self.constants)])})"


RELU = Activation("relu")
