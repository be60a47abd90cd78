"""Runs any ONNX model, or a stretch of one, as it is written: the engine of `export`, `audit` and `diff`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bnlab import peers, reference
from bnlab.peers.engines import Session
from bnlab.runtime.cpu.threads import get_num_threads

_THREADED = 2**18  # input elements; with fewer, starting a pool of threads takes longer than the work
_SAFE_OPSETS = (13, 21)  # where to convert a model that is too old, or too new


class Unavailable(Exception):
    """No engine can load these nodes, or an earlier failure left them without inputs."""


class RunFailed(Unavailable):
    """An engine loaded the nodes, and failed on these inputs."""


def start(model: onnx.ModelProto, like: Mapping[str, Any], *, fallback: bool = True) -> Session:
    """A session for feeds like these. A model that declares no inputs gets theirs.

    onnxruntime comes first. With `fallback`, ONNX's slow evaluator runs what that lacks, such as bfloat16.
    """
    if not model.graph.input:
        model.graph.input.extend(declare(name, data) for name, data in like.items())
    if fallback and _passes_bfloat16(model):
        with suppress(Exception):
            return _reference(model)
    large = sum(getattr(data, "size", 0) for data in like.values()) > _THREADED
    load = partial(peers.session, "onnxruntime", threads=get_num_threads() if large else 1, optimize=False)
    try:
        return partial(_run, load(model))
    except Exception as error:  # onnxruntime's errors share no base class
        failure = error
    opset = next((each.version for each in model.opset_import if not each.domain), _SAFE_OPSETS[0])
    if (target := int(np.clip(opset, *_SAFE_OPSETS))) != opset:
        with suppress(Exception):
            return partial(_run, load(onnx.version_converter.convert_version(model, target)))
    if fallback:
        with suppress(Exception):
            return _reference(model)
    raise Unavailable(_brief(failure)) from failure


def declare(name: str, data: Any) -> onnx.ValueInfoProto:
    if isinstance(data, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.asarray(data[0] if data else np.float32(0)).dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), data.shape
    )


class BatchNormalization(OpRun):
    """Replaces the evaluator's own, which is wrong before opset 14."""

    def _run(self, x: Any, *parameters: Any, epsilon: float, momentum: float, **_: Any) -> tuple[Any, ...]:
        outputs = len(self.onnx_node.output)
        if outputs == 1 and not getattr(self, "training_mode", 0):
            return (reference.batch_norm(x, *parameters, eps=epsilon).astype(x.dtype),)
        y, *batch = reference.batch_norm_train(x, *parameters[:2], eps=epsilon)[:3]
        running = (
            momentum * old + (1 - momentum) * new for old, new in zip(parameters[2:], batch, strict=True)
        )
        return (y.astype(x.dtype), *(v.astype(parameters[2].dtype) for v in (*running, *batch)))[:outputs]


def _reference(model: onnx.ModelProto) -> Session:
    return partial(_run, partial(ReferenceEvaluator(model, new_ops=[BatchNormalization]).run, None))


def _passes_bfloat16(model: onnx.ModelProto) -> bool:
    """onnxruntime loads some such models, and then can't exchange the arrays with NumPy."""
    casts = (each.i for node in model.graph.node for each in node.attribute if each.name == "to")
    return onnx.TensorProto.BFLOAT16 in (*casts, *(x.type.tensor_type.elem_type for x in model.graph.input))


def _run(session: Any, feeds: Mapping[str, Any]) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            return list(session(feeds))
    except Exception as error:
        raise RunFailed(_brief(error)) from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).rpartition("[ONNXRuntimeError] : ")[2].split())[:400]
