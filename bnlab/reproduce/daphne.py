"""DAPHNE's training forward and backward, in both precisions and from its matrix layout too."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from bnlab import functional
from bnlab.reproduce.results import Outcome, Row, judge
from bnlab.zoo import CASES, PublishedCase

DIGITS = 1e-4  # dx is published to five digits

_NOTES = [
    "Upstream works out invVar in float32, even in its float64 run. dx is about the size of its tolerance.",
    "The published digits of dx need a float64 invVar and float64 data: in float32 its terms cancel.",
]


def run(name: str, backends: Sequence[str]) -> Outcome:
    case = CASES[name]
    backward = case.mode == "backward"
    rows: list[Row] = []
    for backend in backends:
        for dtype, layout in product(("float32", "float64"), ("NCHW", "matrix")):
            arguments = {key: a.astype(dtype) for key, a in case.arguments.items()}
            variant = f"{dtype} {layout}"
            if backward:
                arguments["inv_std"] = upstream_inv_var().astype(dtype)
                variant += ", as upstream"
            for output, ours in _outputs(case, arguments, layout, backend).items():
                rows.append(
                    judge(variant, backend, output, ours, case.published[output], case.tolerances[output])
                )
        for layout in ("NCHW", "matrix") if backward else ():
            dx = _outputs(case, {key: a.copy() for key, a in case.arguments.items()}, layout, backend)["dx"]
            variant = f"float64 {layout}, float64 invVar"
            rows.append(judge(variant, backend, "dx", dx, case.published["dx"], DIGITS, relative=True))
    return Outcome(name, rows, _NOTES if backward else [])


def upstream_inv_var() -> Any:
    return 1 / np.sqrt(np.full(3, 1.25, np.float32) + np.float32(1e-5))


def _outputs(case: PublishedCase, arguments: dict[str, Any], layout: str, backend: str) -> dict[str, Any]:
    if layout == "NCHW":
        return case.run(functional, arguments, backend=backend, poison=True)
    # DAPHNE holds an N x (C*H*W) matrix. Viewed as (N, C, H*W), it is read and written in place.
    shape = arguments["x"].shape
    samples, channels = shape[:2]
    matrices = {key: a.reshape(samples, -1) for key, a in arguments.items() if a.ndim > 1}
    result = np.full_like(matrices["x"], np.nan)
    views = {key: matrix.reshape(samples, channels, -1) for key, matrix in matrices.items()}
    out = result.reshape(samples, channels, -1)
    outputs = case.run(functional, arguments | views, backend=backend, poison=True, out=out)
    return outputs | {next(iter(outputs)): result.reshape(shape)}
