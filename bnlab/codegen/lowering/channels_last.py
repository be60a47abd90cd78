"""Moves the channels of a CNN's tensors last, where the CPU's vectors need them.

Windows always give such a tensor. Other work follows its input if it can, so that a network changes layout
only at its ends. Work that can't follow gets a copy in ONNX's own, planar, order.
"""

from collections.abc import Sequence
from dataclasses import replace

from bnlab.codegen.operators.dims import Shape, dense_strides, product
from bnlab.codegen.operators.work import (
    Convolve,
    Map,
    Node,
    Normalize,
    Operand,
    Reduce,
    Resample,
    Slide,
    Splice,
    Tensor,
    Work,
)

_FEW_CHANNELS = 4  # an image's: they would leave most of a vector empty, so a convolution reads them planar


def channels_last(work: Sequence[Work], outputs: Sequence[Tensor]) -> tuple[list[Work], list[Tensor]]:
    """The same computation. Inputs and outputs stay planar."""
    layouts = _Layouts()
    for item in work:
        layouts.add(item)
    outputs = list(map(layouts.planar, outputs))
    return layouts.work, outputs


def _moved(axes: Shape) -> Shape:
    return axes[0], *axes[2:], axes[1]


def _may_read_planar(work: Slide) -> bool:
    channels = work.operands[0].tensor.shape[1]
    few = isinstance(channels, int) and channels <= _FEW_CHANNELS
    return few and isinstance(work, Convolve) and work.groups == 1


def _is_flat(shape: Shape) -> bool:
    """Whether both layouts put the elements in the same order."""
    return shape[1] == 1 or product(shape[2:]) == 1


class _Layouts:
    def __init__(self) -> None:
        self.work: list[Work] = []
        self._made_last: dict[Tensor, Tensor] = {}  # for each tensor whose work now gives it channels last
        self._copies: dict[Tensor, Tensor] = {}  # in the other layout than the one that it was made in

    def add(self, item: Work) -> None:
        x, rank = item.operands[0].tensor, item.out.rank
        order = [0, *range(2, x.rank), 1]
        match item:
            case Slide():
                last = not _may_read_planar(item) or (self._follows(x) and x.shape[1] != 1)
                operands = _whole(self.last(x) if last else self.planar(x)), *self._planar(item.operands[1:])
                item = replace(item, operands=operands, out=self._result(item), reads_last=last)
            case Map() if any(self._follows(x.tensor) and x.fills(item.out.shape) for x in item.operands):
                operands = tuple(self._read_last(each, item.out.shape) for each in item.operands)
                item = replace(item, operands=operands, out=self._result(item))
            case Map():
                item = replace(item, operands=tuple(self._read(x, item.out.shape) for x in item.operands))
            case Normalize() if self._follows(x):
                operands = _whole(self.last(x)), *self._planar(item.operands[1:])
                item = replace(item, operands=operands, out=self._result(item), axis=rank - 1)
            case Reduce() if self._follows(x) and (1 in item.axes or {*item.axes} >= {*order[1:-1]}):
                item = item.permuted(order, (_whole(self.last(x)),), item.out)  # its results keep their order
            case Reduce() | Resample() if self._follows(x) and rank == x.rank:
                operands = _whole(self.last(x)), *self._planar(item.operands[1:])
                item = item.permuted(order, operands, self._result(item))
            case Splice(picks=None) if any(self._follows(each.tensor) for each in item.operands):
                n, channels, pixels = item.out.shape
                rows = product((n, pixels))
                parts = (
                    self.last(each.tensor).view((rows, each.tensor.shape[1], 1)) for each in item.operands
                )
                item = replace(item, operands=tuple(map(_whole, parts)))
                self._made_last[item.out] = out = Tensor((rows, channels, 1), item.out.dtype)
                item = replace(item, out=out)
            case _:
                item = replace(item, operands=self._planar(item.operands))
        self.work.append(item)

    def planar(self, x: Tensor) -> Tensor:
        if (made := self._made_last.get(owner := x.memory)) is None:
            return x
        if not _is_flat(owner.shape):
            n, *spatial, channels = dense_strides(_moved(owner.shape))
            made = self._copy(
                owner, Operand(made, (n, channels, *spatial)), owner.shape, "to planar channels"
            )
        return made.view(x.shape)

    def last(self, x: Tensor) -> Tensor:
        shape = _moved(x.shape)
        if self._follows(x):
            return self._made_last[x.memory].view(shape)
        source = self.planar(x)
        if _is_flat(x.shape):
            return source.view(shape)
        return self._copy(source, Operand(source, _moved(dense_strides(x.shape))), shape, "to channels last")

    def _follows(self, x: Tensor) -> bool:
        """Whether `x` was made channels last. A view counts if it only regroups the spatial axes."""
        return x.memory in self._made_last and x.rank > 2 and x.shape[:2] == x.memory.shape[:2]

    def _result(self, item: Work) -> Tensor:
        self._made_last[item.out] = Tensor(_moved(item.out.shape), item.out.dtype)
        return self._made_last[item.out]

    def _copy(self, key: Tensor, source: Operand, shape: Shape, name: str) -> Tensor:
        if key not in self._copies:
            self._copies[key] = Tensor(shape, key.dtype)
            self.work.append(Map.copy(Node("Transpose", name), source, self._copies[key]))
        return self._copies[key]

    def _planar(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(Operand(self.planar(each.tensor), each.strides) for each in operands)

    def _read(self, operand: Operand, shape: Shape) -> Operand:
        """Straight from channels last, if each axis of `shape` walks one axis of the tensor, or none."""
        x = operand.tensor
        if self._follows(x):
            n, *spatial, channels = dense_strides(_moved(x.shape))
            own = zip(x.shape, dense_strides(x.shape), strict=True)
            steps = dict(zip(own, (n, channels, *spatial), strict=True))
            walked = list(zip(shape, operand.strides, strict=True))
            if all(axis[1] == 0 or axis in steps for axis in walked):
                return Operand(self.last(x), tuple(0 if axis[1] == 0 else steps[axis] for axis in walked))
        return Operand(self.planar(x), operand.strides)

    def _read_last(self, operand: Operand, shape: Shape) -> Operand:
        if self._follows(operand.tensor) and operand.fills(shape):
            return Operand(self.last(operand.tensor), dense_strides(_moved(shape)))
        read = self._read(operand, shape)
        return Operand(read.tensor, _moved(read.strides))


def _whole(x: Tensor) -> Operand:
    return Operand.over(x, x.shape)
