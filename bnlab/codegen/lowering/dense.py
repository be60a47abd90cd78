"""Fully connected layers, whose weights are laid out ahead. Small ones run in a chain, on chip."""

from typing import Any

import numpy as np

from bnlab.codegen.expr import ceil_div
from bnlab.codegen.lowering.epilogue import EpilogueWriter, epilogue_of, headers_for
from bnlab.codegen.lowering.fusion import Group, is_dense, is_small
from bnlab.codegen.lowering.kernel import Context, KernelBuilder, tasks_for
from bnlab.codegen.operators.dims import dense_strides, product
from bnlab.codegen.operators.work import Product
from bnlab.codegen.program import Launch, Strategy
from bnlab.dtypes import compute_type

_VECTOR_BYTES = 32
_ROW_UNIT = 12  # a whole number of the CPU's register tiles, which have 6 or 12 rows
_COLUMN_PART = 128
_PRODUCTS_PER_TASK = 1 << 18
_THREADS = 128


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    """None if this is no such layer, or one that is too large for the CUDA chain."""
    cuda = context.target == "cuda"
    if not (is_small if cuda else is_dense)(group.head):
        return ()
    kernel, real = KernelBuilder(context, group.out.dtype), compute_type(group.out.dtype)
    lanes = _VECTOR_BYTES // real.itemsize
    kernel.pointer(context.memory[group.layers[0].head.operands[0].tensor], "x")
    layers: list[dict[str, Any]] = []
    prepare: list[Launch] = []
    for layer in group.layers:
        matrix = _matrix(layer).astype(real)
        weights = context.memory.constant("weights", matrix if cuda else _panels(matrix, lanes))
        epilogue = epilogue_of(layer, context)
        prepare += epilogue.prepare
        k, n = matrix.shape
        name = kernel.pointer(weights, "weights")
        statements = EpilogueWriter(kernel, layer.out.shape, layer.out.rank - 1).statements(epilogue.terms)
        layers.append({"k": k, "n": n, "width": n + -n % lanes, "weights": name, "statements": statements})
    kernel.pointer(context.memory[group.out], "y", written=True)

    rows, headers = product(group.out.shape[:-1]), headers_for(context)
    text: dict[str, Any] = {"layers": layers, "rows": kernel.size(rows)}
    label = "dense" if len(layers) == 1 else f"dense_chain{len(layers)}"
    if cuda:
        block = 128 // real.itemsize
        headers.append("model/layer.h")
        launch = kernel.launch(
            "dense.cu", label, ceil_div(rows, block), _THREADS, headers, block=block, **text
        )
        why = f"small constant weights: each block keeps {block} rows in shared memory"
    else:
        parts = ceil_div(layers[-1]["n"], _COLUMN_PART)
        cost = rows * sum(layer["k"] * layer["n"] for layer in layers)
        tasks = tasks_for(ceil_div(rows, _ROW_UNIT) * parts, cost, _PRODUCTS_PER_TASK)
        text.update(unit=_ROW_UNIT, part=_COLUMN_PART, parts=parts)
        headers += ["sums.h", "model/multiply_add.h", "model/panels.h"]
        launch = kernel.launch("dense.cpp", label, tasks, headers=headers, **text)
        why = "constant weights, packed ahead for register tiles"
    if len(layers) > 1:
        return (Strategy("chain", f"{why}; rows pass through all {len(layers)} layers", (*prepare, launch)),)
    return (Strategy("dense", why, (*prepare, launch)),)


def _matrix(layer: Group) -> np.ndarray:
    """The weights as (k, n)."""
    work = layer.head
    assert isinstance(work, Product)
    b, shape = work.operands[1], (work.k, work.out.shape[-1])
    assert b.tensor.value is not None
    stored_so = b.tensor.shape == shape and b.strides[-2:] == dense_strides(shape)
    return b.tensor.value if stored_so else b.tensor.value.T


def _panels(matrix: np.ndarray, lanes: int) -> np.ndarray:
    """Panels two vectors wide, one after another. The last is padded to whole vectors."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % lanes)))
    return np.concatenate(
        [padded[:, i : i + 2 * lanes].ravel() for i in range(0, padded.shape[1], 2 * lanes)]
    )
