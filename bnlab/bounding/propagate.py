"""Carry sets of inputs through a model, for `bounds` and `collapse`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from bnlab.bounding import transfer
from bnlab.bounding.elementwise import function_of
from bnlab.bounding.interval import Interval
from bnlab.bounding.zonotope import Zonotope, ZonotopeOrArray, lift
from bnlab.codegen.apply import apply, is_defined, stored_tensors
from bnlab.codegen.operators.interpret import numbers
from bnlab.codegen.operators.trace import Trace, Undecided
from bnlab.codegen.operators.work import Locate, Map, Node, Normalize, Resample, Tensor, Work
from bnlab.dtypes import FLOAT32, FLOAT64
from bnlab.errors import InputError, ModelError
from bnlab.graph.load import Source, inline_functions, load, opset_of
from bnlab.graph.nodes import dims_of, title

MAX_ELEMENTS = 2**26  # of an input, and of a tensor that is padded or repeated
MAX_TERMS = 2**23  # float64 numbers in one tensor's terms: 64 MiB
MAX_WORK = 2**32  # inputs times activations, for an exact result


class Network:
    """A model's work, traced for the shapes of the first inputs that it gets."""

    def __init__(self, source: Source) -> None:
        model = load(source)
        inline_functions(model)
        self._opset, self.graph = opset_of(model), model.graph
        self._nodes = _needed(self.graph)
        if unknown := [node for node in self._nodes if not is_defined(node)]:
            listed = ", ".join({node.op_type: title(node) for node in unknown}.values())
            raise ModelError(
                f"bnlab can't bound {listed}. It handles the operators that docs/models.md lists, in "
                "inference mode: cut the model before these nodes, with onnx.utils.extract_model."
            )
        self._shapes: list[tuple[int, ...]] | None = None

    def trace(self, shapes: list[tuple[int, ...]]) -> None:
        """`nonlinear` then names the nodes that are not affine in what varies."""
        if shapes == self._shapes:
            return
        types = (value.dtype.numpy() if value.dtype else FLOAT32 for value in self.graph.inputs)
        self._inputs = list(map(Tensor, shapes, types))
        tensors = stored_tensors(self.graph) | dict(zip(self.graph.inputs, self._inputs, strict=True))
        t = Trace(self._opset)
        self._titles: dict[Node, str] = {}
        for node in self._nodes:
            with _naming(title(node)):
                tensors |= apply(t, node, [None if v is None else tensors[v] for v in node.inputs])
            self._titles[t.node] = title(node)
        self._outputs = [tensors[value] for value in self.graph.outputs]
        self._work = {work.out: work for work in t.work}
        # The size of each input and result of a node that varies. What a node makes on the way is left out.
        results = {tensor.memory for tensor in tensors.values()}
        self._varying = set(self._inputs)
        self.nonlinear: list[str] = []
        for work in t.work:
            if any(varies := self._varies(work)):
                self._varying.add(work.out)
                self.nonlinear += [] if transfer.is_affine(work, varies) else [self._titles[work.node]]
        self._sizes = {tensor: _size(tensor) for tensor in self._varying & results}
        self._shapes = shapes

    def input_shape(self, value: ir.Value, given: Sequence[int] = ()) -> tuple[int, ...]:
        """The input's shape. A dynamic size comes from the end of `given`; a dynamic batch defaults to 1."""
        dims = dims_of(value)
        if dims is None:
            return tuple(given)
        offered: list[int | None] = [*[None] * len(dims), *given][len(given) :]
        if offered and offered[0] is None:
            offered[0] = 1
        sizes = [dim if isinstance(dim, int) else size for dim, size in zip(dims, offered, strict=True)]
        fits = all(size in (1, wanted) for size, wanted in zip(given[::-1], sizes[::-1], strict=False))
        if None in sizes or len(given) > len(dims) or not fits:
            raise InputError(
                f"Input {value.name!r} has the shape {dims}, which {tuple(given)} doesn't fit or doesn't "
                "settle. Give the input's full shape."
            )
        shape = tuple(size or 0 for size in sizes)
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise InputError(
                f"Input {value.name!r} has the shape {shape}. Use 1 to {MAX_ELEMENTS:,} elements."
            )
        return shape

    @np.errstate(all="ignore")
    def run(self, inputs: list[Zonotope], refine: bool = False) -> list[Zonotope]:
        """With `refine`, slack becomes terms while they fit."""
        self.trace([x.shape for x in inputs])
        room = self._room() if refine else 0
        terms = max((x.terms for x in inputs), default=0)
        values: dict[Tensor, ZonotopeOrArray] = {}

        def keep(tensor: Tensor, x: ZonotopeOrArray) -> None:
            nonlocal terms
            if refine and tensor in self._sizes:
                x = lift(x).tightened()
                if 0 < (loose := x.loose()).size <= room - terms:
                    x, terms = x.with_terms(terms, loose), terms + loose.size
            values[tensor] = x

        def read(tensor: Tensor) -> ZonotopeOrArray:
            whole = values[tensor.memory] if tensor.value is None else tensor.value
            return whole.reshape(numbers(tensor.shape, {}))

        for tensor, x in zip(self._inputs, inputs, strict=True):
            keep(tensor, x)
        operands = [each.tensor for work in self._work.values() for each in work.operands]
        readers = Counter(tensor.memory for tensor in (*self._outputs, *operands))
        for work in self._work.values():
            keep(work.out, self._step(work, [read(each.tensor) for each in work.operands]))
            for spent in (each.tensor.memory for each in work.operands):
                readers[spent] -= 1
                if not readers[spent]:
                    values.pop(spent, None)
        return [lift(read(tensor)) for tensor in self._outputs]

    def intervals_are_exact(self) -> bool:
        """True for an affine chain that mixes elements at most once, and copies none before that."""
        if self.nonlinear:
            return False
        correlated: set[Tensor] = set()
        for work in self._work.values():
            varying = [each.tensor for each in work.operands if each.tensor.memory in self._varying]
            if not varying:
                continue
            mixes = not (work.moves or isinstance(work, Map | Normalize))
            if len(varying) > 1 or (mixes and varying[0].memory in correlated) or transfer.is_cubic(work):
                return False
            if mixes or varying[0].memory in correlated or self._copies(work):
                correlated.add(work.out)
        return True

    def columns(self, boxes: list[Zonotope], refine: bool = False) -> Iterator[tuple[list[Zonotope], int]]:
        """An affine network's outputs, with one term for each input element that varies, a few at a time.

        Yields the outputs and the number of those terms, which come first. With `refine`, half the room is
        left for terms that follow the rounding. It needs an earlier trace.
        """
        count = sum(int(np.count_nonzero(box.slack)) for box in boxes)
        activations = sum(self._sizes.values())
        if count * activations > MAX_WORK:
            raise InputError(
                f"An exact result needs {count:,} inputs times {activations:,} activations; the limit is "
                f"{MAX_WORK:,}. Vary fewer inputs, or pass intervals=True to bounds for looser ones."
            )
        step = max(self._room() // (1 + refine), 1)
        for index, box in enumerate(boxes):
            loose = np.flatnonzero(box.slack)
            for start in range(0, loose.size, step):
                radius, chosen = np.zeros(box.shape), loose[start : start + step]
                radius.flat[chosen] = box.slack.flat[chosen]
                inputs = [Zonotope.box(other.centre) for other in boxes]
                part = Zonotope(box.rows, radius, Interval(-radius, radius) + box.centre)
                inputs[index] = part.with_terms(0, chosen)
                yield self.run(inputs, refine), chosen.size

    def _room(self) -> int:
        """How many terms fit."""
        return MAX_TERMS // max([1, *map(_size, self._varying)])

    def _varies(self, work: Work) -> list[bool]:
        return [each.tensor.memory in self._varying for each in work.operands]

    def _copies(self, work: Work) -> bool:
        """Whether an element of the one operand that varies reaches several results."""
        sizes, slot = [_size(each.tensor) for each in work.operands], self._varies(work).index(True)
        if not work.moves:
            return _size(work.out) > sizes[slot]
        uses = np.bincount(transfer.places(work).ravel())[sum(sizes[:slot]) : sum(sizes[: slot + 1])]
        return bool((uses > 1).any())

    def _step(self, work: Work, operands: list[ZonotopeOrArray]) -> ZonotopeOrArray:
        with _naming(self._titles[work.node]):
            _check_before(work)
            if isinstance(work, Map) and (slot := self._gated(work)) is not None:
                return transfer.silu(work, operands, slot)
            result = transfer.transfer(work, operands)
            if not isinstance(result, Zonotope):
                return result
            if (dtype := work.out.dtype).kind in "iu":  # these follow real arithmetic only until they wrap
                whole = np.iinfo(dtype)
                if (result.limits.low < whole.min).any() or (result.limits.high > whole.max).any():
                    raise ValueError(f"its result may not fit {dtype}")
        if not np.isfinite(result.limits.magnitude()).all():
            raise ModelError(
                f"The bounds are not finite after {self._titles[work.node]}: they overflow, or leave its "
                "domain. Use a smaller box, and check the model's parameters with bnlab.audit."
            )
        return result

    def _gated(self, work: Map) -> int | None:
        """Which operand is x, if `work` is x * sigmoid(x)."""
        for slot, x in enumerate(work.operands if function_of(work) is np.multiply else ()):
            gate = self._work.get(work.operands[1 - slot].tensor)
            if isinstance(gate, Map) and function_of(gate) == "sigmoid" and gate.operands == (x,):
                return slot
        return None


def _needed(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the outputs depend on. The others are cut loose, so that they count as no reader."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
        else:
            node.resize_inputs(0)
    return nodes[::-1]


@contextmanager
def _naming(node: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, Undecided) as error:
        raise ModelError(f"bnlab can't bound {node}: {error}.") from error


def _size(tensor: Tensor) -> int:
    return math.prod(numbers(tensor.shape, {}))


def _check_before(work: Work) -> None:
    """Refuse work that real arithmetic doesn't describe, or that pads or repeats past the limit."""
    dtype = work.out.dtype
    limit = max(MAX_ELEMENTS, sum(_size(each.tensor) for each in work.operands))
    if (work.moves or isinstance(work, Resample)) and _size(work.out) > limit:
        raise ValueError(f"its result would have more than {MAX_ELEMENTS:,} elements")
    if work.moves:
        return
    if isinstance(work, Locate):
        raise ValueError("its Indices output depends on the input")
    if isinstance(work, Map) and work.formula == "{0}":
        if dtype not in (FLOAT32, FLOAT64):
            raise ValueError(f"a cast to {ir.DataType.from_numpy(dtype).name} is not affine")
    elif dtype.kind in "iu" and not transfer.keeps_integers(work):
        raise ValueError("it truncates its result, as integer division does")
