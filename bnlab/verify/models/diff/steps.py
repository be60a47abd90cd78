"""A side of a comparison as a list of steps, each of which can run alone on any input."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np
import onnx

from bnlab.dtypes import FLOATS, Array, DType
from bnlab.peers import any_engine
from bnlab.peers.any_engine import Unavailable
from bnlab.peers.engines import Session
from bnlab.verify.models.diff import heap

Values = dict[str, Any]
Engine = Callable[[onnx.ModelProto, Values], Session]

# A step's `op` is ONNX's name for it, where ONNX has one. A Dropout that is off is an Identity.
MOVES = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
AFFINE = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxPool", "ReduceMax", "ReduceMean"}
WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# Converters fold other steps into these, but seldom these into each other.
HEAVY = POOLS | WEIGHTED | {"Attention", "Einsum", "GRU", "LSTM", "Module", "RNN", "Resize"}


@dataclass(frozen=True, eq=False)
class Node:
    """An ONNX node with the constants that it reads. `shell` is an empty model with its opsets."""

    proto: onnx.NodeProto
    constants: dict[str, Array]
    shell: onnx.ModelProto

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}

    @property
    def parameters(self) -> dict[int, Array]:
        """The constant inputs, by position."""
        return {i: self.constants[name] for i, name in enumerate(self.proto.input) if name in self.constants}

    def changed(self, changes: Mapping[Any, Any]) -> "Node":
        """A copy with other attributes (by name) and constant inputs (by position). None removes one."""
        inputs, constants = list(self.proto.input), dict(self.constants)
        for index, array in changes.items():
            if isinstance(index, int):
                inputs += [""] * (index + 1 - len(inputs))
                inputs[index] = "" if array is None else f"{self.proto.output[0]}.input{index}"
                constants |= {} if array is None else {inputs[index]: array}
        while not inputs[-1]:
            inputs.pop()
        attributes = self.attributes | {name: v for name, v in changes.items() if isinstance(name, str)}
        proto = onnx.helper.make_node(
            self.proto.op_type,
            inputs,
            self.proto.output,
            self.proto.name,
            domain=self.proto.domain,
            **attributes,
        )
        return Node(proto, constants, self.shell)


@dataclass(frozen=True, eq=False)
class Norm:
    """What a BatchNorm step applies: float64 vectors by role, with no statistics if it stores none."""

    values: dict[str, Array]
    eps: float
    training: bool
    axis: int = 1


@dataclass(eq=False)
class Step:
    """`nodes` do the same in ONNX, if that is known. `inputs` leave out the constants."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    start: Callable[[Values], Session]
    nodes: tuple[Node, ...] = ()
    norm: Norm | None = None
    session: tuple[Any, Session] | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        name: str,
        op: str,
        inputs: Iterable[str],
        nodes: Sequence[Node],
        engine: Engine = any_engine.start,
        norm: Norm | None = None,
    ) -> "Step":
        outputs = tuple(filter(None, nodes[-1].proto.output))

        def start(like: Values) -> Session:
            return engine(model_of(nodes, outputs), like)

        return cls(name, op, tuple(dict.fromkeys(inputs)), outputs, start, tuple(nodes), norm)

    @property
    def node(self) -> Node | None:
        return self.nodes[0] if len(self.nodes) == 1 else None

    def changed(self, changes: Mapping[Any, Any]) -> "Step":
        return Step.of(self.name, self.op, self.inputs, [self.nodes[0].changed(changes)])

    def replaced(self, function: Callable[[Any], Any]) -> "Step":
        """A step that gives `function` of this one's first input."""
        return replace(
            self,
            start=lambda _: lambda feeds: [function(feeds[self.inputs[0]])],
            outputs=self.outputs[:1],
            session=None,
        )

    def __call__(self, values: Mapping[str, Any]) -> Values:
        """The outputs. The session stays open for the next call, until it is set to None."""
        if any(name not in values for name in self.inputs):
            raise Unavailable("an earlier step failed")
        feeds = {name: values[name] for name in self.inputs}
        key = [(getattr(x, "dtype", None), getattr(x, "shape", None)) for x in feeds.values()]
        if self.session is None or self.session[0] != key:
            self.session = key, self.start(feeds)
        results = self.session[1](feeds)
        heap.note(sum(getattr(result, "nbytes", 0) for result in results))
        return dict(zip(self.outputs, results, strict=True))


@dataclass(eq=False)
class Side:
    """`outputs` maps each output's name to a value's. `results` are those of a whole run, if one was made."""

    label: str
    kind: str  # "module", "file" or "compiled model"
    steps: list[Step]
    feeds: Values
    outputs: dict[str, str]
    stored: set[DType]  # the types of its weights
    results: Values | None = None
    moved: bool = False  # it takes the inputs with their channels on another axis

    def __post_init__(self) -> None:
        needed, kept = set(self.outputs.values()), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]


def is_float(value: Any) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def model_of(nodes: Sequence[Node], outputs: Iterable[str]) -> onnx.ModelProto:
    """These nodes as a model that has yet to declare its inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(nodes[0].shell)
    model.graph.node.extend(node.proto for node in nodes)
    constants = {name: array for node in nodes for name, array in node.constants.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in constants.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def run(
    steps: Sequence[Step],
    values: Mapping[str, Any],
    wanted: Collection[str],
    disturb: Callable[[Any], Any] = lambda x: x,
) -> Values:
    """Run steps in turn, on `disturb` of each input. A value is dropped after its last reader."""
    live, readers = dict(values), Counter([*wanted, *(name for step in steps for name in step.inputs)])
    for step in steps:
        session = step.session
        try:
            live |= step({name: disturb(live[name]) for name in step.inputs if name in live})
        finally:
            step.session = session
        readers.subtract(step.inputs)
        for name in (*step.inputs, *step.outputs):
            if not readers[name]:
                live.pop(name, None)
    return {name: live[name] for name in wanted}
