"""The SOFIE and Marabou cases: build in PyTorch, export, generate, run."""

import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from bnlab.exporting import export
from bnlab.model import compile
from bnlab.reproduce.results import Outcome, judge
from bnlab.zoo import CASES, data_path

OPSET = 13
TOLERANCE = 1e-6  # of the largest value


def run(name: str, backends: Sequence[str]) -> Outcome:
    case = CASES[name]
    proto, origin = _model(name)
    x = np.array(case.model_input, np.float32)
    rows = []
    for backend in backends:
        y = compile(proto, backend=backend, poison=True)(x)
        rows.append(judge("float32", backend, "y", y, case.published["y"], TOLERANCE, relative=True))
    return Outcome(name, rows, [origin])


def export_case(name: str, folder: Path) -> Path:
    """Build a case's model and write it as `<name>.onnx`."""
    from bnlab.zoo.models import MODELS

    example = np.array(CASES[name].model_input, np.float32)
    return export(MODELS[name](), example, folder / f"{name}.onnx", opset=OPSET)


def _model(name: str) -> tuple[onnx.ModelProto, str]:
    if find_spec("torch") is None:
        origin = "PyTorch is not installed, so the ONNX file that ships with bnlab was compiled."
        return onnx.load(data_path(f"models/{name}.onnx")), origin
    with tempfile.TemporaryDirectory() as folder:
        proto = onnx.load(export_case(name, Path(folder)))
    operators = ", ".join(node.op_type for node in proto.graph.node)
    return proto, f"Built in PyTorch, exported at opset {OPSET} ({operators}) and compiled."
