"""The activations that can be fused into a kernel. Their formulas are in templates/formulas.h."""

from dataclasses import dataclass

from bnlab.codegen.host import c_double


@dataclass(frozen=True)
class Activation:
    """`name` is a function of formulas.h, and `constants` are its arguments after the value."""

    name: str
    constants: tuple[float, ...] = ()

    def apply(self, value: str, real: str = "Real") -> str:
        """C for the activation of `value`, a scalar or a vector whose element type is `real`."""
        function = "hyperbolic_tangent" if self.name == "tanh" else self.name
        return f"{function}({', '.join([value, *(f'{real}({c_double(c)})' for c in self.constants)])})"


RELU = Activation("relu")
