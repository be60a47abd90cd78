"""A case as an ONNX model of one BatchNormalization node, for back ends and for fixtures."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from bnlab.errors import InputError
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.modes import Inputs

OPSET = 15
ONNX_MODES = ("inference", "train", "running")
_NEUTRAL = {"scale": 1, "B": 0, "input_mean": 0, "input_var": 1}
_SOURCES = {
    "scale": ["scale"],
    "B": ["bias"],
    "input_mean": ["mean", "running_mean"],
    "input_var": ["var", "running_var"],
}


def require_onnx_mode(mode: str) -> None:
    if mode not in ONNX_MODES:
        raise InputError(f"ONNX has no operator for mode {mode!r}. Choose from: {', '.join(ONNX_MODES)}.")


def node_feeds(inputs: Inputs) -> dict[str, Array]:
    """The node's five inputs. Those that a mode lacks are neutral."""
    x = np.ascontiguousarray(inputs["x"])
    vectors = {name: a for name, a in inputs.items() if getattr(a, "ndim", 0) == 1}
    dtype = next(iter(vectors.values()), x).dtype
    feeds = {"X": x}
    for name, neutral in _NEUTRAL.items():
        found = [vectors[source] for source in _SOURCES[name] if source in vectors]
        feeds[name] = found[0] if found else np.full(x.shape[1], neutral, dtype)
    return feeds


def node_model(mode: str, feeds: dict[str, Array], inputs: Inputs, opset: int = OPSET) -> onnx.ModelProto:
    """Attributes at their default are left out for some shapes, so that both spellings are tested."""
    training, spelt_out = mode != "inference", bool(feeds["X"].shape[0] % 2 == 0)
    attributes: dict[str, Any] = {}
    for name, key, default in (("epsilon", "eps", 1e-5), ("momentum", "momentum", 0.9)):
        if spelt_out or inputs.get(key, default) != default:
            attributes[name] = float(inputs.get(key, default))
    if opset >= 14 and (training or spelt_out):
        attributes["training_mode"] = int(training)
    if opset < 7:
        attributes["is_test"] = int(not training)
    if feeds["scale"].ndim > 1:
        attributes["spatial"] = 0
    outputs = {"Y": feeds["X"]}
    if training:
        names = ["running_mean", "running_var"] + ["saved_mean", "saved_var"] * (opset < 14)
        outputs |= dict.fromkeys(names, feeds["input_mean"])

    def described(arrays: dict[str, Array]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    node = helper.make_node("BatchNormalization", list(feeds), list(outputs), **attributes)
    graph = helper.make_graph([node], "batch_norm", described(feeds), described(outputs))
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
