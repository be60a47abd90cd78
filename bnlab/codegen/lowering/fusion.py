"""Groups work into kernels. A value stays in registers when the next node is its only reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bnlab.codegen.operators.dims import dense_strides, is_static, product
from bnlab.codegen.operators.work import Map, Node, Normalize, Product, Tensor, Train, Work

MAX_STAGES = 12
MAX_LAYERS = 8
MAX_CHAIN_WIDTH = 128  # a block of rows this wide, twice over, fits shared memory and a CPU's L1 cache


@dataclass(frozen=True)
class Stage:
    """Work done on a value before it is stored. The value stands in for operand number `slot`."""

    work: Map | Normalize
    slot: int


@dataclass(eq=False)
class Group:
    """`head`, then its `stages`. `before` is a layer that the same kernel runs first."""

    head: Work
    stages: list[Stage] = field(default_factory=list)
    before: Group | None = None

    @property
    def out(self) -> Tensor:
        return self.stages[-1].work.out if self.stages else self.head.out

    @property
    def layers(self) -> list[Group]:
        return [*self.before.layers, self] if self.before else [self]

    @property
    def work(self) -> list[Work]:
        return [work for layer in self.layers for work in (layer.head, *(s.work for s in layer.stages))]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(work.node for work in self.work))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return self.out, *self.head.outputs[1:]

    @property
    def reads(self) -> list[Tensor]:
        """The memory that the group loads from."""
        inside = {work.out for work in self.work}
        used = (operand.tensor.memory for work in self.work for operand in work.operands)
        return [tensor for tensor in dict.fromkeys(used) if tensor not in inside]


def is_dense(work: Work) -> bool:
    """Whether this is a fully connected layer: rows of data times one constant matrix."""
    if not isinstance(work, Product):
        return False
    a, b = work.operands
    rows_of_a = dense_strides((*work.out.shape[:-1], work.k))
    return b.tensor.value is not None and b.tensor.rank == 2 and b.tensor.size != 0 and a.strides == rows_of_a


def is_small(work: Work) -> bool:
    if not (isinstance(work, Product) and is_dense(work)):
        return False
    sizes = work.k, work.out.shape[-1]
    return is_static(sizes) and all(size <= MAX_CHAIN_WIDTH for size in sizes)


def group(work: Sequence[Work], outputs: Sequence[Tensor], fuse: bool) -> list[Group]:
    """The work that `outputs` need, in an order that can run. Unfused, a group is one node."""
    readers = Counter(tensor.memory for tensor in outputs)
    needed, consumed = [], set[Tensor]()
    for item in reversed(work):
        if any(readers[tensor] for tensor in item.outputs):
            needed.append(item)
            read = [operand.tensor.memory for operand in item.operands]
            readers.update(read)
            consumed.update(read)

    # A group moves to the end as it grows, where all that its new stage reads has been computed.
    makers: dict[Tensor, Group] = {}
    for item in reversed(needed):
        chosen = Group(item)
        for slot, operand in enumerate(item.operands):
            maker = makers.get(operand.tensor)
            if (
                maker
                and isinstance(item, Map | Normalize)
                and (fuse or item.node is maker.head.node)
                and readers[operand.tensor] == 1
                and operand.fills(item.out.shape)
                and _accepts(maker, item, slot, consumed)
            ):
                chosen = makers.pop(operand.tensor)
                chosen.stages.append(Stage(item, slot))
                break
        makers[item.out] = chosen
    if fuse:
        _chain_layers(makers, readers)
    return list(makers.values())


def _accepts(maker: Group, item: Map | Normalize, slot: int, consumed: set[Tensor]) -> bool:
    head = maker.head
    if (
        len(maker.stages) == MAX_STAGES
        or not item.out.dtype == head.out.dtype == head.operands[0].tensor.dtype
    ):
        return False  # a cast has to round, so it is never fused
    if isinstance(item, Normalize):
        return isinstance(head, Product) and slot == 0
    if isinstance(head, Normalize | Train):
        if consumed.intersection(head.outputs[1:]):
            return False  # the statistics' readers may come before the group's new place
        if item.activation:
            return not any(isinstance(s.work, Map) and s.work.activation for s in maker.stages)
        residual = item.node.op_type == "Add" and all(o.fills(item.out.shape) for o in item.operands)
        return residual and not maker.stages
    return isinstance(head, Map | Product)


def _chain_layers(makers: dict[Tensor, Group], readers: Counter[Tensor]) -> None:
    """Join runs of small layers, so that a block of rows goes through all of them on chip."""
    for layer in list(makers.values()):
        if not is_small(layer.head):
            continue
        source = layer.head.operands[0].tensor.memory
        before = makers.get(source)
        if (
            before
            and is_small(before.head)
            and readers[source] == 1
            and product(source.shape[:-1]) == product(layer.out.shape[:-1])
            and source.shape[-1] == layer.head.operands[0].tensor.shape[-1]
            and len(before.layers) < MAX_LAYERS
        ):
            layer.before = makers.pop(source)
