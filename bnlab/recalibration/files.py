"""Recalibrates an ONNX model."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.codegen.constants import Constants, check_made_constants
from bnlab.dtypes import Array
from bnlab.errors import InputError, ModelError
from bnlab.folding.editor import Editor
from bnlab.folding.lowered import Lowered, find_lowered, really
from bnlab.graph import batchnorm
from bnlab.graph.load import Source, load, load_proto, opset_of
from bnlab.graph.nodes import every_node, name_of
from bnlab.graph.shape_inference import Inferred
from bnlab.peers.any_engine import Unavailable
from bnlab.recalibration.lockstep import Start, Stop, Stops, estimate, too_large
from bnlab.verify.models.activations import Activations
from bnlab.verify.models.audit import bind
from bnlab.verify.training.batches import Parameters, batches_of

_MOST_STOPPED = 4096  # each holds a table of the graph's nodes


def recalibrate_file(source: Source, batches: Any, exact: bool) -> onnx.ModelProto:
    proto = load_proto(source)
    model = load(proto)
    check_made_constants(model)
    editor = Editor(model, proto)
    nodes, left = _prepare(model, editor)
    if not nodes:
        why = _reasons(left) or "it has none. If the exporter folded them, recalibrate the module"
        raise ModelError(f"No BatchNorm of the model can be recalibrated: {why}.")
    names = [value.name or "" for value in model.graph.inputs]

    def starts() -> Iterator[Start]:
        for batch in batches_of(batches, Parameters(names, len(names))):
            given = next(iter(batch.args.values()), None)
            try:
                feeds = bind(model.graph, given if isinstance(given, dict) else batch.named)
            except InputError as error:
                raise InputError(f"Batch {batch.number}: {error}") from error
            feeds = {value: array.copy() for value, array in feeds.items()}  # a loader may reuse its buffer
            yield partial(_stops, model, nodes, feeds), sum(array.nbytes for array in feeds.values())

    done = estimate(starts(), len(nodes), exact, _MOST_STOPPED)
    left |= {name_of(n): "it got under two values a channel" for n in nodes if n not in done}
    if not done:
        raise InputError(f"Nothing was recalibrated: {_reasons(left)}.")
    if left:
        warnings.warn(f"bnlab.recalibrate left {_reasons(left)}.", stacklevel=3)
    editor.finish(rewritten=())
    return proto


def _reasons(left: dict[str, str]) -> str:
    return "; ".join(f"{name!r} ({why})" for name, why in list(left.items())[:8]) + "; ..." * (len(left) > 8)


def _prepare(model: ir.Model, editor: Editor) -> tuple[list[ir.Node], dict[str, str]]:
    """Give each node statistics of its own, since files share equal tensors. Also says why any is left."""
    inferred = Inferred(model)
    constants, left, nodes = Constants(inferred), {}, []
    for lowered in find_lowered(model, inferred, constants):
        if "mean" not in lowered.values:
            left[lowered.name] = "its statistics are merged into its constants"
        elif lowered.nodes[0].graph is not model.graph or lowered.axis != 1 - (lowered.rank or 0):
            left[lowered.name] = "it is lowered, and not on axis 1 of the main graph"
        else:
            _restore(lowered, editor, inferred.dtype(lowered.x), opset_of(model))
    for node, scope, opset in list(every_node(model)):
        if not batchnorm.is_batch_norm(node):
            continue
        if scope:
            left[name_of(node)] = f"it is in a {scope}"
            continue
        training = batchnorm.parse(node, opset).mode == "train"
        held = [constants.get(value) for value in node.inputs[3:]]
        if kind := really(node, training, inferred, constants):
            left[name_of(node)] = f"it is really {kind}"
        elif training or any(array is None for array in held):
            left[name_of(node)] = "it is in training mode" if training else "its statistics are not stored"
        else:
            for index, role, array in zip((3, 4), ("mean", "var"), held, strict=True):
                assert array is not None
                editor.replace_input(node, index, editor.store(node, f"{node.outputs[0].name}.{role}", array))
            nodes.append(node)
    return nodes, left


def _restore(lowered: Lowered, editor: Editor, dtype: Any, opset: int) -> None:
    """Put a BatchNormalization node in the place of the arithmetic."""
    last, name = lowered.nodes[-1], lowered.y.name
    held = [
        editor.store(last, f"{name}.{role}", lowered.values[role].astype(dtype))
        for role in batchnorm.PARAMETERS
    ]
    attributes: dict[str, Any] = {"epsilon": lowered.eps} | ({"is_test": 1} if opset < 7 else {})
    node = ir.node("BatchNormalization", [lowered.x, *held], attributes, name=lowered.name)
    assert last.graph is not None
    last.graph.insert_before(last, node)
    (y,) = node.outputs
    y.name, y.type, y.shape = name, lowered.y.type, lowered.y.shape
    lowered.y.replace_all_uses_with(y, replace_graph_outputs=True)
    for old in lowered.nodes:
        editor.remove(old)


def _stops(model: ir.Model, nodes: list[ir.Node], feeds: dict[ir.Value, Array]) -> Stops:
    activations = Activations(model, feeds, nodes)
    for node in nodes:
        try:
            x, *parameters = activations.arguments(node)
        except Unavailable as error:
            raise ModelError(
                f"The nodes before {name_of(node)!r} can't run on these batches: {error}"
            ) from error
        per_element = batchnorm.parse(node, opset_of(model)).per_element(
            x.shape, [p.shape for p in parameters]
        )
        rows = x.reshape(len(x), parameters[0].size) if per_element or x.ndim == 1 else x
        yield Stop(node, name_of(node), partial(_write, node)), partial(np.asarray, rows)
        del x, rows


def _write(node: ir.Node, mean: Array, var: Array) -> None:
    for value, values in zip(node.inputs[3:], (mean, var), strict=True):
        assert value is not None
        assert value.const_value is not None
        old = value.const_value.numpy()
        if not np.isfinite(new := values.reshape(old.shape).astype(old.dtype)).all():
            raise too_large(name_of(node), var, old.dtype)
        value.const_value = ir.Tensor(new, name=value.name)
