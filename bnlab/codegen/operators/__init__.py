"""What each ONNX operator means: one short function each, with attributes as keywords.

A function gets the `Trace` and its input tensors, records kernel work on the trace or evaluates it
ahead, and returns its outputs. Nothing here imports ONNX.
"""

from bnlab.codegen.operators import (
    activations,
    ahead,
    elementwise,
    layout,
    logic,
    normalization,
    products,
    reductions,
    resize,
    slicing,
    windows,
)
from bnlab.codegen.operators.trace import OPERATORS

__all__ = [
    "OPERATORS",
    "activations",
    "ahead",
    "elementwise",
    "layout",
    "logic",
    "normalization",
    "products",
    "reductions",
    "resize",
    "slicing",
    "windows",
]
