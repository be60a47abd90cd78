"""Gives a function, a layer, a CUDA kernel, a C library and an ONNX back end one face for the suite."""

from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.library import CFunction
from bnlab.verify.adapters.module import ModuleTarget, is_layer
from bnlab.verify.adapters.target import FunctionTarget, Target

__all__ = ["CFunction", "Target", "adapt"]


def adapt(
    thing: Any, mode: str, *, arrays: str, launch: Any, backend: str | None, opset: int | None
) -> Target:
    target: Target
    if is_layer(thing):
        target, arrays = ModuleTarget(thing, mode, arrays), "numpy"
    elif hasattr(thing, "launch"):
        from bnlab.verify.adapters.kernel import KernelTarget

        target = KernelTarget(thing, mode, launch, backend)
        launch = backend = None
    elif hasattr(thing, "prepare"):
        from bnlab.verify.adapters.onnx_backend import OnnxTarget

        target = OnnxTarget(thing, mode, opset, backend)
        opset = backend = None
    elif isinstance(thing, CFunction):
        target = thing.target(mode)
    elif callable(thing):
        target, arrays = FunctionTarget(thing, mode, arrays), "numpy"
    else:
        raise InputError(
            f"Can't check {thing!r:.60}. Give a function, a PyTorch layer, a bnlab.Kernel, "
            "a CFunction or an onnx.backend."
        )
    unused = {
        "launch": launch,
        "backend": backend,
        "opset": opset,
        "arrays": None if arrays == "numpy" else arrays,
    }
    for option, value in unused.items():
        if value is not None:
            raise InputError(
                f"The option {option} does not apply to {target.name}, {target.kind}. Leave it out."
            )
    return target
