"""Gives a function, a layer, a CUDA kernel, a C library and an ONNX back end one face for the suite."""

import os
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.adapters.library import CFunction
from bnlab.verify.adapters.module import ModuleTarget, is_layer
from bnlab.verify.adapters.target import FunctionTarget, Target
from bnlab.verify.suite.modes import check_fused

__all__ = ["CFunction", "Target", "adapt"]


def adapt(
    thing: Any,
    mode: str | None,
    *,
    arrays: str = "numpy",
    opset: int | None = None,
    fused: Any = None,
    **cuda: Any,
) -> Target:
    """`cuda` holds launch, backend, bind, include and define."""
    target: Target
    cuda = {option: value for option, value in cuda.items() if value not in (None, (), [], {})}
    fused = None if fused is None else check_fused(fused, mode or "inference")
    if isinstance(thing, str | os.PathLike) or (hasattr(thing, "compile") and hasattr(thing, "origin")):
        from bnlab.verify.adapters.cuda_files import cuda_target

        target, cuda = cuda_target(thing, mode, fused, **cuda), {}
    elif is_layer(thing):
        target, arrays = ModuleTarget(thing, mode or "inference", arrays), "numpy"
    elif hasattr(thing, "prepare"):
        from bnlab.verify.adapters.onnx_backend import OnnxTarget

        target = OnnxTarget(thing, mode or "inference", opset, cuda.pop("backend", None))
        opset = None
    elif isinstance(thing, CFunction):
        target = thing.target(mode or "inference")
    elif callable(thing):
        target, arrays = FunctionTarget(thing, mode or "inference", arrays, fused or ()), "numpy"
    else:
        raise InputError(
            f"Can't check {thing!r:.60}. Give a function, a PyTorch layer, a bnlab.Kernel, "
            "a HostFunction, 'file.cu:name', a CFunction or an onnx.backend."
        )
    unused = {
        **cuda,
        "fused": None if target.fuses else fused or None,
        "opset": opset,
        "arrays": None if arrays == "numpy" else arrays,
    }
    for option, value in unused.items():
        if value is not None:
            raise InputError(
                f"The option {option} does not apply to {target.name}, {target.kind}. Leave it out."
            )
    target.arguments += "" if fused is None else f", fused={fused!r}"
    return target
