"""Walks an ONNX graph once: folds what is known ahead, and records the rest as kernel work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from bnlab.codegen import constants
from bnlab.codegen.apply import apply
from bnlab.codegen.expr import Expr
from bnlab.codegen.lowering.masks import as_numbers
from bnlab.codegen.lowering.schedule import Schedule, schedule
from bnlab.codegen.operators import OPERATORS
from bnlab.codegen.operators.trace import Trace, Undecided
from bnlab.codegen.operators.work import Node, Tensor, Work, known
from bnlab.codegen.program import Target
from bnlab.codegen.signature import Signature, signature_of
from bnlab.dtypes import FLOATS
from bnlab.errors import ModelError
from bnlab.graph.load import Source, inline_functions, load, opset_of
from bnlab.graph.nodes import name_of, title

FIRST_OPSET = 6


@dataclass(frozen=True)
class Traced:
    """`ahead` and `views` are the nodes that need no kernel."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    work: tuple[Work, ...]
    conditions: tuple[Expr, ...]
    ahead: tuple[Node, ...]
    views: tuple[Node, ...]
    sizes: tuple[Expr, ...]

    @property
    def results(self) -> list[Tensor]:
        """The outputs that kernels write. They write booleans as the numbers 0 and 1."""
        return [tensor for tensor in self.outputs if tensor.dtype in FLOATS or tensor.value is None]

    def schedule(self, target: Target, *, fuse: bool, library: bool, plain: bool = False) -> Schedule:
        """A program from the inputs that aren't known to the `results`."""
        inputs = [tensor for tensor in self.inputs if tensor.value is None]
        work, outputs = as_numbers(self.work, self.results)
        return schedule(work, inputs, outputs, self.sizes, target, fuse=fuse, library=library, plain=plain)


class Graph:
    """A model whose operators are all supported."""

    def __init__(self, source: Source) -> None:
        model = load(source)
        inline_functions(model)
        self._model, self._graph, self._opset = model, model.graph, opset_of(model)
        if self._opset < FIRST_OPSET:
            raise ModelError(
                f"The model uses opset {self._opset}, and bnlab compiles opsets from {FIRST_OPSET} on. "
                "Convert it with onnx.version_converter."
            )
        self.signature: Signature = signature_of(model.graph)
        self.output_names = tuple(value.name or "" for value in model.graph.outputs)
        self._require_support()

    def to_proto(self) -> Source:
        """The model as it was loaded, with its weights inside."""
        return ir.serde.serialize_model(self._model)

    def fingerprint(self) -> str:
        """A digest of what the model computes. The names of its tensors and nodes don't count."""
        graph = self._graph
        values = [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]
        number = {value: index for index, value in enumerate(values)}.get
        parts: list[Any] = [self._opset, [(each.dtype, str(each.shape)) for each in self.signature.inputs]]
        parts += [(node.op_type, [v and number(v) for v in node.inputs]) for node in graph]
        total = hashlib.sha256(repr([*parts, list(map(number, graph.outputs))]).encode())
        for attribute in (attribute for node in graph for attribute in node.attributes.values()):
            total.update(ir.serde.serialize_attribute(attribute).SerializeToString())
        for tensor in (value.const_value for value in graph.initializers.values()):
            assert tensor is not None
            total.update(f"{tensor.dtype}{tensor.shape}".encode())
            total.update(tensor.tobytes() if tensor.dtype != ir.DataType.STRING else b"")
        return total.hexdigest()

    def trace(self, inputs: Sequence[Tensor] | None = None) -> Traced:
        """Trace for these inputs, or for all that the model declares, which may raise Undecided."""
        sizes = tuple(self.signature.labels) if inputs is None else ()
        inputs = self._declared() if inputs is None else inputs
        tensors: dict[ir.Value, Tensor] = dict(zip(self._graph.inputs, inputs, strict=True))
        for value in self._graph.initializers.values():
            assert value.const_value is not None
            tensors[value] = known(value.const_value.numpy())
        t = Trace(self._opset)
        ahead, views = [], []
        for node in self._graph:
            recorded = len(t.work)
            try:
                given = [None if value is None else tensors[value] for value in node.inputs]
                if (folded := _fold(node, given)) is not None:
                    t.node, tensors[node.outputs[0]] = Node(node.op_type, name_of(node)), folded
                elif node.op_type not in OPERATORS:
                    raise Undecided(f"{title(node)} works on a dynamic size")
                else:
                    tensors |= apply(t, node, given)
                require_kernels(t.work[recorded:])
            except ValueError as error:
                raise ModelError(
                    f"Can't compile {title(node)}: {error}. Check the node and what reaches it."
                ) from None
            if tensors[node.outputs[0]].value is not None:
                ahead.append(t.node)
            elif len(t.work) == recorded:
                views.append(t.node)
        outputs = tuple(tensors[value] for value in self._graph.outputs)
        if any(out.value is not None and out.value.dtype == object for out in outputs):
            raise Undecided("an output holds a dynamic size")
        return Traced(
            tuple(inputs), outputs, tuple(t.work), tuple(t.conditions), tuple(ahead), tuple(views), sizes
        )

    def _declared(self) -> list[Tensor]:
        tensors = []
        for declared in self.signature.inputs:
            if declared.by_value:
                raise Undecided(f"the code depends on the value of input {declared.name!r}")
            if declared.shape is None:
                raise Undecided(f"the model doesn't give the rank of input {declared.name!r}")
            tensors.append(Tensor(declared.shape, declared.dtype))
        return tensors

    def _require_support(self) -> None:
        declared = zip(self._graph.inputs, self.signature.inputs, strict=True)
        ahead = {*self._graph.initializers.values(), *(value for value, given in declared if given.by_value)}
        missing: dict[str, list[str]] = {}
        for node in self._graph:
            reads = {"Shape": (), "CastLike": node.inputs[:1]}.get(node.op_type, node.inputs)
            foldable = not node.domain and node.op_type in constants.OPERATORS
            if foldable and all(value is None or value in ahead for value in reads):
                ahead.update(node.outputs)
            elif node.domain or node.op_type not in OPERATORS:
                kind = f"{node.domain}.{node.op_type}".lstrip(".") + (" on run-time data" * foldable)
                missing.setdefault(kind, []).append(repr(name_of(node)))
        if missing:
            lines = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in missing.items())
            raise ModelError(
                f"The model has operators that bnlab can't compile, in these nodes:{lines}\n"
                f"It compiles {', '.join(sorted(OPERATORS))}, and evaluates constants and shape arithmetic "
                "ahead. Cut out the part that you need with onnx.utils.extract_model, or use bnlab.audit "
                "and bnlab.fold, which take any operator."
            )


def require_kernels(work: Sequence[Work]) -> None:
    for item in work:
        for tensor in (*(operand.tensor for operand in item.operands), item.out):
            if tensor.dtype not in FLOATS and tensor.dtype != bool:
                raise ValueError(
                    f"it would need a kernel for {tensor.dtype}, and kernels work on float32, float64, "
                    "float16 and bfloat16"
                )


def _fold(node: ir.Node, inputs: list[Tensor | None]) -> Tensor | None:
    """The node's output, if NumPy can work it out from what is known."""
    given = [tensor for tensor in inputs if tensor is not None]
    if node.op_type not in constants.OPERATORS or any(tensor.value is None for tensor in given):
        return None
    moved = len(given) if node.op_type == "Concat" else int(node.op_type in constants.MOVES)
    if any(tensor.value is not None and tensor.value.dtype == object for tensor in given[moved:]):
        return None
    result = constants.evaluate(node, [tensor.value if tensor else None for tensor in inputs])
    return known(result, given[0].dtype if moved else None)
