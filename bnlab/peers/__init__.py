"""Other libraries' BatchNorm behind one interface. They are witnesses and rivals, never the judge.

Each library is imported only when it is asked for.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bnlab.errors import BackendError, InputError

if TYPE_CHECKING:
    import onnx

    from bnlab.peers.engines import Session

# Recent onnxruntime builds upload usage events unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_PACKAGES = {
    "torch": "torch",
    "onnxruntime": "onnxruntime",
    "onnx-reference": "onnx",
    "openvino": "openvino",
    "cudnn": "cupy",
}
NAMES = tuple(_PACKAGES)
ENGINES = ("onnxruntime", "onnx-reference", "openvino")  # those that run ONNX models
MODES = {
    "torch": ("inference", "train", "backward", "backward_eval", "running"),
    "onnxruntime": ("inference", "train", "running"),
    "onnx-reference": ("inference", "train", "running"),
    "openvino": ("inference",),
    "cudnn": ("inference", "train", "backward"),
}


def problem(name: str) -> str | None:
    """Why this peer can't run here, or None if it can."""
    if name not in _PACKAGES:
        raise InputError(f"Unknown peer {name!r}. Use one of: {', '.join(NAMES)}.")
    if find_spec(_PACKAGES[name]) is None:
        return f"{name} needs the Python package {_PACKAGES[name]}, which is not installed."
    return import_module("bnlab.peers.cudnn").problem() if name == "cudnn" else None


def version(name: str) -> str:
    _require(name)
    if name == "cudnn":
        return import_module("bnlab.peers.cudnn_api").load().version
    if name == "openvino":
        return import_module("bnlab.peers.engines").import_openvino().__version__.partition("-")[0]
    return str(import_module(_PACKAGES[name]).__version__)


def operator(name: str, mode: str = "inference", *, opset: int = 15) -> Callable[..., Any]:
    """The peer's BatchNorm on channels-first NumPy arrays, with the signature that `bnlab.check` calls.

    `opset` is that of the one-node model which an ONNX engine is given.
    """
    _require(name)
    if mode not in MODES[name]:
        raise InputError(f"{name} has no mode {mode!r}. Use one of: {', '.join(MODES[name])}.")
    if name in ENGINES:
        return getattr(import_module("bnlab.peers.engines").Operator(name, opset), mode)
    return getattr(import_module("bnlab.peers.pytorch" if name == "torch" else "bnlab.peers.cudnn"), mode)


def session(
    name: str, model: onnx.ModelProto, *, threads: int | None = None, optimize: bool = True
) -> Session:
    """`run(feeds)`, which gives the outputs in the graph's order. The engine's own errors pass through.

    Without `optimize`, onnxruntime runs the nodes as they are written.
    """
    _require(name)
    if name not in ENGINES:
        raise InputError(f"{name} does not run ONNX models. Use one of: {', '.join(ENGINES)}.")
    return import_module("bnlab.peers.engines").SESSIONS[name](model, threads, optimize)


def _require(name: str) -> None:
    if why := problem(name):
        raise BackendError(why)
