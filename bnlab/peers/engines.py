"""The peers that run ONNX models: onnxruntime, ONNX's ReferenceEvaluator and OpenVINO."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bnlab.dtypes import DType
from bnlab.errors import InputError

Array = np.ndarray
Session = Callable[[Mapping[str, Array]], Sequence[Array]]


def _onnxruntime(model: onnx.ModelProto, threads: int | None, optimize: bool) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it raises what it would log
    options.intra_op_num_threads = threads or 0
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Such sessions are many and short-lived, so each must let go of its memory and its cores.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return partial(session.run, [output.name for output in session.get_outputs()])


def _reference(model: onnx.ModelProto, threads: int | None, optimize: bool) -> Session:
    from onnx.reference import ReferenceEvaluator

    return partial(ReferenceEvaluator(model).run, None)  # type: ignore[return-value]


def import_openvino() -> Any:
    """Importing OpenVINO sends a usage report over the network, unless its telemetry package is hidden."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module("openvino")


def _openvino(model: onnx.ModelProto, threads: int | None, optimize: bool) -> Session:
    core = import_openvino().Core()
    # Left alone, it computes float32 models in bfloat16 where the processor can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or 0}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    return lambda feeds: compiled(feeds).to_tuple()


SESSIONS = {"onnxruntime": _onnxruntime, "onnx-reference": _reference, "openvino": _openvino}


def make_model(
    nodes: Sequence[onnx.NodeProto],
    dtype: DType,
    inputs: Mapping[str, Sequence[int | None]],
    outputs: Sequence[str],
    constants: Mapping[str, Array] | None = None,
    opset: int = 15,
) -> onnx.ModelProto:
    """A model whose inputs (name: shape) and outputs all have one dtype."""
    element = helper.np_dtype_to_tensor_dtype(dtype)
    graph = helper.make_graph(
        nodes,
        "batch_norm",
        [helper.make_tensor_value_info(name, element, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, element, None) for name in outputs],
        [onnx.numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


class Operator:
    """An engine's BatchNormalization node as plain functions."""

    def __init__(self, engine: str, opset: int) -> None:
        self.engine, self.opset = engine, opset

    def inference(self, x: Array, scale: Any, bias: Any, mean: Array, var: Array, eps: float = 1e-5) -> Array:
        return self._run(x, (scale, bias, mean, var), epsilon=float(eps))[0]

    def train(self, x: Array, scale: Any, bias: Any, eps: float = 1e-5) -> Array:
        return self._run(x, (scale, bias, None, None), epsilon=float(eps), training_mode=1)[0]

    def running(
        self, x: Array, running_mean: Array, running_var: Array, momentum: float = 0.9
    ) -> tuple[Array, ...]:
        parameters = (None, None, running_mean, running_var)
        return tuple(self._run(x, parameters, momentum=float(momentum), training_mode=1)[1:])

    def _run(self, x: Array, parameters: tuple[Any, ...], **attributes: float) -> Sequence[Array]:
        if "training_mode" in attributes and self.opset < 14:
            raise InputError(f"Opset {self.opset} has no training_mode attribute. Use opset 14 or later.")
        channels = x.shape[1] if x.ndim > 1 else 1
        feeds = {"x": np.ascontiguousarray(x)}
        for (name, default), value in zip(_DEFAULTS.items(), parameters, strict=True):
            feeds[name] = np.full(channels, default if value is None else value, x.dtype)
        return _one_node(self.engine, self.opset, x.dtype, x.ndim, **attributes)(feeds)


_DEFAULTS = {"scale": 1, "bias": 0, "mean": 0, "var": 1}


@lru_cache(maxsize=64)
def _one_node(engine: str, opset: int, dtype: DType, rank: int, **attributes: Any) -> Session:
    inputs = {"x": [None] * rank} | {name: [None] for name in _DEFAULTS}
    outputs = ["y", "new_mean", "new_var"] if "training_mode" in attributes else ["y"]
    if opset < 7:
        attributes["is_test"] = 1
    node = helper.make_node("BatchNormalization", list(inputs), outputs, **attributes)
    return SESSIONS[engine](make_model([node], dtype, inputs, outputs, opset=opset), 1, False)
