"""PyTorch to one ONNX file, with its BatchNormalization nodes kept."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from bnlab.errors import InputError, ModelError
from bnlab.graph.files import MAX_BYTES, write
from bnlab.graph.opset_changes import NEWEST_OPSET
from bnlab.optional import require

DEFAULT_OPSET = 17
OLDEST_OPSET = 7
_TRANSLATED = range(18, 21)  # what PyTorch writes itself. ONNX's converter takes it up from there


def export(
    module: Any,
    example: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    opset: int | None = None,
    dynamic_batch: bool = True,
) -> Path:
    """Write `module`, which must be in eval mode, to `path`. The module is left as it is.

    `example` is a tensor or NumPy array, a tuple of arguments, or a dict of keyword arguments; `kwargs`
    adds more of those. A tensor under a key is named by it. Other inputs are named X (or X0, X1, ...)
    and outputs Y (or Y0, Y1, ...). With `dynamic_batch`, the file accepts any size on axis 0.

    The graph is first run against the module, on fresh data and other batch sizes, and refused if it differs.
    """
    torch = require("torch", "bnlab.export")
    from bnlab.exporting import capture, check, opsets, translate
    from bnlab.exporting.example import Example

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"export needs a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file name such as 'model.onnx', not {type(path).__name__}.")
    opset = _checked_opset(opset)
    _require_eval(module)
    _require_fit(module)
    with _quiet(), torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        given = Example(module, example, kwargs or {}, dynamic_batch)
        check.require_stateless(given)
        model = translate.translate(capture.capture(given), min(max(opset, _TRANSLATED[0]), _TRANSLATED[-1]))
        if opset < _TRANSLATED[0]:
            opsets.lower(model, opset)
        translate.finish(model, given.input_names, given.output_names)
        proto = _valid(ir.to_proto(model), opset)
        check.verify(proto, given)
    write(proto, path := Path(path))
    return path


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns about its own internals. What matters, it raises."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _valid(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        if opset > _TRANSLATED[-1]:
            model = onnx.version_converter.convert_version(model, opset)
        # The oldest that serves, for old readers. From IR 4, a weight need not be an input too.
        model.ir_version = max(
            4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        )
        onnx.checker.check_model(model, full_check=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"This module is not valid ONNX at opset {opset}: {str(error).strip()}\n"
            "Try a newer opset=, or float32 weights."
        ) from error
    return model


def _checked_opset(opset: object) -> int:
    if opset is None:
        return DEFAULT_OPSET
    newest = min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)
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
