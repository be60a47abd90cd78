"""Groups work into kernels. A value stays in registers when all its readers are in its own kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bnlab.codegen.operators.dims import dense_strides, is_static, product
from bnlab.codegen.operators.work import Convolve, Map, Node, Normalize, Product, Slide, Tensor, Train, Work
from bnlab.codegen.program import Target
from bnlab.dtypes import compute_type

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
    """`head`, then its `stages`. `before` is a layer that the same kernel runs first.

    `prologue` is elementwise work that a window's kernel does on its input as it loads it.
    """

    head: Work
    stages: list[Stage] = field(default_factory=list)
    before: Group | None = None
    prologue: Group | None = None
    obstacle: str = ""  # why an elementwise head didn't join the group that makes its input

    @property
    def out(self) -> Tensor:
        return self.stages[-1].work.out if self.stages else self.head.out

    @property
    def layers(self) -> list[Group]:
        return [*self.before.layers, self] if self.before else [self]

    @property
    def work(self) -> list[Work]:
        earlier = (work for each in (self.before, self.prologue) if each for work in each.work)
        return [*earlier, self.head, *(stage.work for stage in self.stages)]

    @property
    def kept(self) -> dict[Tensor, str]:
        """A name for each value that is read again later than by the next stage, as x in x * sigmoid(x)."""
        work = self.work
        again = [a.out for i, a in enumerate(work) if any(a.out in _read_by(b) for b in work[i + 2 :])]
        return {tensor: f"kept{number}" for number, tensor in enumerate(again, 1)}

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(work.node for work in self.work))


def _read_by(work: Work) -> list[Tensor]:
    return [operand.tensor.memory for operand in work.operands]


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


def group(work: Sequence[Work], outputs: Sequence[Tensor], fuse: bool, target: Target) -> list[Group]:
    """The work that `outputs` need, in an order that can run. Unfused, a group is one node."""
    readers = Counter(tensor.memory for tensor in outputs)
    needed, consumed = [], set[Tensor]()
    for item in reversed(work):
        if any(readers[tensor] for tensor in item.outputs):
            needed.append(item)
            readers.update(_read_by(item))
            consumed.update(_read_by(item))
    needed.reverse()

    # A group moves to the end as it grows, where all that its new stage reads has been computed.
    makers: dict[Tensor, Group] = {}
    claimed: dict[Work, Group] = {}
    for position, item in enumerate(needed):
        obstacles = []
        for tensor in _read_by(item) if isinstance(item, Map | Normalize) else ():
            if (maker := makers.get(tensor)) and item not in claimed:
                stages = _stages_after(tensor, needed[position : position + MAX_STAGES], readers)
                if not (fuse or item.node is maker.head.node):
                    obstacles.append("fuse=False")
                elif not stages or claimed.keys() & stages:
                    obstacles.append(_why_not_a_stage(item, tensor, readers))
                elif obstacle := _refusal(maker, stages, consumed):
                    obstacles.append(obstacle)
                else:
                    claimed.update(dict.fromkeys(stages, maker))
        if maker := claimed.get(item):
            assert isinstance(item, Map | Normalize)
            on_chip = {each.out for each in maker.work}
            slot = next(i for i, tensor in enumerate(_read_by(item)) if tensor in on_chip)
            makers.pop(maker.out).stages.append(Stage(item, slot))
        makers[item.out] = maker or Group(item, obstacle=obstacles[0] if obstacles else "")
    if fuse:
        _chain_layers(makers, readers)
        _feed_windows(makers, readers, target)
    return list(makers.values())


def _stages_after(value: Tensor, following: Sequence[Work], readers: Counter[Tensor]) -> list[Work]:
    """The shortest run of elementwise work that uses `value` up, and leaves one value in its place."""
    unread = Counter({value: readers[value]})
    stages: list[Work] = []
    for item in following:
        if not (reads := [operand for operand in item.operands if operand.tensor.memory in unread]):
            continue
        if not isinstance(item, Map | Normalize) or item.out.dtype != value.dtype:
            break
        if not all(operand.tensor in unread and operand.fills(item.out.shape) for operand in reads):
            break
        if isinstance(item, Normalize) and (stages or reads != [item.operands[0]]):
            break
        stages.append(item)
        unread.subtract(operand.tensor for operand in reads)
        if not unread.total():
            return stages
        unread[item.out] = readers[item.out]
    return []


def _why_not_a_stage(item: Work, value: Tensor, readers: Counter[Tensor]) -> str:
    if readers[value] > 1:
        return "its input has other readers"
    if item.out.dtype != value.dtype:
        return "a cast has to round"
    return "it reads its input reshaped, reordered or broadcast"


def _refusal(maker: Group, stages: list[Work], consumed: set[Tensor]) -> str:
    """Why `maker` can't take these stages, or nothing if it can."""
    head = maker.head
    if len(maker.stages) + len(stages) > MAX_STAGES:
        return f"a kernel takes at most {MAX_STAGES} stages"
    if head.out.dtype != head.operands[0].tensor.dtype:
        return "a cast has to round"
    if isinstance(stages[0], Normalize):
        return (
            "" if isinstance(head, Product | Slide) else "BN follows only a product, a convolution or a pool"
        )
    if isinstance(head, Train):
        if consumed.intersection(head.outputs[1:]):  # their readers may come before the group's new place
            return "the batch's statistics are read too"
        fits = fits_batch_norm([*(stage.work for stage in maker.stages), *stages])
        return "" if fits else "BN in training takes only a residual and an activation"
    return (
        ""
        if isinstance(head, Map | Normalize | Product | Slide)
        else f"{head.node.op_type} takes no epilogue"
    )


def fits_batch_norm(stages: Sequence[Work]) -> bool:
    """Whether BN's own kernels can do these: a residual, then an activation. Either may be absent."""
    rest = list(stages)
    if rest and isinstance(last := rest[-1], Map) and last.activation:
        rest.pop()
    match rest:
        case [Map(formula="{0} + {1}", operands=(a, b), out=out)]:
            return a.fills(out.shape) and b.fills(out.shape) and a.tensor is not b.tensor
    return not rest


def _feed_windows(makers: dict[Tensor, Group], readers: Counter[Tensor], target: Target) -> None:
    """Work whose one reader is a window may be done as that loads its input, and then needs no pass."""
    for layer in list(makers.values()):
        work, x = layer.head, layer.head.operands[0].tensor
        if not (isinstance(work, Slide) and readers[x] == 1 and (source := makers.get(x))):
            continue
        if source.head.operands[0].tensor.dtype != x.dtype or (target == "cpp" and not work.reads_last):
            continue
        if isinstance(source.head, Map | Normalize):
            layer.prologue = makers.pop(x)
        elif target == "cpp" and work.is_channelwise and _is_pointwise(source):
            layer.before = makers.pop(x)


def _is_pointwise(layer: Group) -> bool:
    """Whether this is a 1 x 1 convolution that can read its input where it lies."""
    work = layer.head
    if not isinstance(work, Convolve) or layer.prologue or work.out.dtype != compute_type(work.out.dtype):
        return False
    usual = work.reads_last and work.groups == 1 and not work.transposed
    return usual and all(axis.is_identity for axis in work.window)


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
