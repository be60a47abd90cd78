"""PyTorch to one ONNX file, with its BatchNormalization nodes kept."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx

from bnlab.errors import InputError, ModelError
from bnlab.graph.files import MAX_BYTES, write
from bnlab.optional import require

DEFAULT_OPSET = 17
OLDEST_OPSET = 7
NEWEST_TRACED_OPSET = 20  # the tracer's limit; ONNX's converter takes it from there


def export(
    module: Any,
    example: Any,
    path: str | os.PathLike[str],
    *,
    opset: int | None = None,
    dynamic_batch: bool = True,
) -> Path:
    """Write `module`, which must be in eval mode, to `path`. The module is left as it is.

    `example` is a tensor or NumPy array, or a tuple of them. Inputs are named X (or X0, X1, ...) and
    outputs Y (or Y0, Y1, ...). With `dynamic_batch`, the file accepts any size on axis 0.
    """
    torch = require("torch", "bnlab.export")
    from bnlab.zoo import tracing

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"export needs a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file name such as 'model.onnx', not {type(path).__name__}.")
    opset = _checked_opset(opset)
    _require_eval(module)
    _require_fit(module)
    model = tracing.trace(module, example, min(opset, NEWEST_TRACED_OPSET), dynamic_batch)
    try:
        if opset > NEWEST_TRACED_OPSET:
            model = onnx.version_converter.convert_version(model, opset)
            needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
            model.ir_version = max(model.ir_version, needed)
        onnx.checker.check_model(model, full_check=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"This module is not valid ONNX at opset {opset}: {str(error).strip()}\n"
            "Try a newer opset=, or float32 weights."
        ) from error
    write(model, path := Path(path))
    return path


def _checked_opset(opset: object) -> int:
    if opset is None:
        return DEFAULT_OPSET
    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, Integral) or not OLDEST_OPSET <= int(opset) <= newest:
        raise InputError(
            f"Can't write opset {opset!r}: choose a whole number from {OLDEST_OPSET} to {newest}."
        )
    return int(opset)


def _require_eval(module: Any) -> None:
    for name, part in module.named_modules():
        if part.training:
            which = f"Submodule {name!r} ({type(part).__name__})" if name else "The module"
            raise InputError(
                f"{which} is in train mode, where BatchNorm uses each batch's own statistics, but the "
                "file would use the stored ones. Call module.eval() before export."
            )


def _require_fit(module: Any) -> None:
    from torch.nn.parameter import is_lazy

    tensors = [*module.parameters(), *module.buffers()]
    if any(is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise InputError("The module has weights with no values yet. Load them, or run a lazy module once.")
    if (size := sum(tensor.numel() * tensor.element_size() for tensor in tensors)) > MAX_BYTES:
        raise ModelError(
            f"The weights take {size / 2**30:.1f} GiB, but one ONNX file holds less than 2 GiB. Export the "
            "module in parts, or use torch.onnx.export(..., optimize=False), which writes a side file."
        )
