"""An ONNX model, or a compiled one, as steps: one for each node that depends on the inputs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.codegen.constants import Constants, check_made_constants
from bnlab.dtypes import Array
from bnlab.errors import BnlabError, ModelError
from bnlab.folding.lowered import find_lowered
from bnlab.graph import batchnorm
from bnlab.graph.load import Source, inline_functions, load, opset_of
from bnlab.graph.nodes import name_of
from bnlab.graph.shape_inference import Inferred, shell
from bnlab.model import Model
from bnlab.peers import any_engine
from bnlab.peers.engines import Session
from bnlab.verify.models.activations import reads, stored
from bnlab.verify.models.diff.steps import Engine, Node, Norm, Side, Step, Values, is_float


def read(source: Source | Model) -> ir.Model:
    model = load(source.__getstate__()["source"] if isinstance(source, Model) else source)  # type: ignore[index]
    check_made_constants(model)
    with suppress(ModelError):  # a call that is left is then one step
        inline_functions(model)
    return model


def onnx_side(label: str, model: ir.Model, feeds: Values, compiled: Model | None = None) -> Side:
    engine: Engine = any_engine.start if compiled is None else partial(_compile, compiled)
    constants = Constants(trust_shapes=False)
    outputs: dict[str, str] = {}
    given = dict(feeds)
    for value in model.graph.outputs:
        name = value.name or ""
        if (array := stored(value, constants)) is not None:
            given[name] = array
        while name in outputs:  # a value that is returned twice
            name += "'"
        outputs[name] = value.name or ""
    steps = list(_steps(model, constants, engine))
    types = {v.dtype.numpy() for v in model.graph.initializers.values() if v.dtype is not None}
    types |= {array.dtype for step in steps for node in step.nodes for array in node.constants.values()}
    if compiled is None:
        return Side(label, "file", steps, given, outputs, types)
    results = dict(zip(outputs, _as_tuple(compiled(feeds)), strict=True))
    return Side(label, "compiled model", steps, given, outputs, types, results)


def _steps(model: ir.Model, constants: Constants, engine: Engine) -> Iterator[Step]:
    empty = shell(model)
    # A BatchNorm that a converter wrote as arithmetic is one step, in the place of its last node.
    lowered = {each.y.producer(): each for each in find_lowered(model, Inferred(model), constants)}
    inner = {node for each in lowered.values() for node in each.nodes} - lowered.keys()
    for node in model.graph:
        if node in inner or all(stored(value, constants) is not None for value in node.outputs):
            continue
        group = lowered.get(node)
        nodes, inputs = [], list[str]()
        for member in group.nodes if group else [node]:
            held = {value.name or "": stored(value, constants) for value in reads(member)}
            inputs += [name for name, array in held.items() if array is None]
            known = {name: array for name, array in held.items() if array is not None}
            nodes.append(Node(ir.serde.serialize_node(member), known, empty))
        if group:
            norm = _norm(group.values, group.eps, False, group.axis)
            yield Step.of(group.name, "BatchNormalization", [group.x.name or ""], nodes, engine, norm)
        elif _op(nodes[0]) == "Dropout":
            seeded = nodes[0].changed({"seed": nodes[0].attributes.get("seed", 0)})
            yield Step.of(name_of(node), "Dropout", inputs, [seeded], _afresh)
        else:
            norm = _node_norm(node, nodes[0], opset_of(model))
            yield Step.of(name_of(node), _op(nodes[0]), inputs, nodes, engine, norm)


def _afresh(part: onnx.ModelProto, like: Values) -> Session:
    """A new session for each run, so that a seeded Dropout drops the same. Else it passes for rounding."""
    return lambda feeds: any_engine.start(part, like)(feeds)


def _op(node: Node) -> str:
    if node.proto.op_type != "Dropout":
        return node.proto.op_type
    active = any(node.proto.input[2:]) and node.parameters.get(2, True) and node.parameters.get(1, True)
    return "Dropout" if active else "Identity"


def _node_norm(node: ir.Node, described: Node, opset: int) -> Norm | None:
    if not batchnorm.is_batch_norm(node):
        return None
    spec = batchnorm.parse(node, opset)
    values = {batchnorm.PARAMETERS[i - 1]: array for i, array in described.parameters.items() if i}
    return _norm(values, spec.eps, spec.mode == "train", 1)


def _norm(values: dict[str, Array] | None, eps: float | None, training: bool, axis: int) -> Norm | None:
    if eps is None or not values or len(values) < len(batchnorm.PARAMETERS):
        return None
    return Norm({role: v.astype(np.float64).ravel() for role, v in values.items()}, eps, training, axis)


def _compile(whole: Model, part: onnx.ModelProto, like: Values) -> Session:
    """One step, compiled as the whole model was. Arithmetic on shapes has no kernel to check."""
    if part.graph.node[0].op_type in ("Shape", "Size") or not any(map(is_float, like.values())):
        return any_engine.start(part, like)
    part.graph.input.extend(any_engine.declare(name, data) for name, data in like.items())

    def run(feeds: Any) -> Any:
        try:
            return _as_tuple(model(feeds))
        except BnlabError as error:
            raise any_engine.RunFailed(str(error)) from error

    try:
        model = Model(part, backend=whole.backend, fuse=whole.fuse, plain=whole.plain)
    except ModelError as error:
        raise any_engine.Unavailable(str(error)) from error
    return run


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
