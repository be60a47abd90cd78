"""Saves Concat its copies. On the CPU, a window writes its result straight into the Concat."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bnlab.codegen.expr import Size
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.memory import Memory
from bnlab.codegen.operators.work import Operand, Slide, Splice, Tensor, Work


def with_shared_prefixes(work: Sequence[Work]) -> list[Work]:
    """Concat(a, b, c) after Concat(a, b), as in DenseNet, joins that result and c."""
    joined: dict[tuple[object, ...], Tensor] = {}
    result = []
    for item in work:
        if isinstance(item, Splice) and item.picks is None:
            parts = tuple((each.tensor.memory, each.tensor.shape) for each in item.operands)
            if len(parts) > 2 and (prefix := joined.get(parts[:-1])):
                item = replace(item, operands=(Operand.over(prefix, prefix.shape), item.operands[-1]))
            joined[parts] = item.out
        result.append(item)
    return result


def place_parts(groups: Sequence[Group], outputs: Sequence[Tensor], memory: Memory) -> None:
    """A part then has other channels between its pixels, which only windows can read or write around."""
    makers = {group.out: group for group in groups}
    readers: dict[Tensor, list[tuple[Group, Work, Operand]]] = defaultdict(list)
    for group in groups:
        for item in group.work:
            for operand in item.operands:
                readers[operand.tensor.memory].append((group, item, operand))
    results = {tensor.memory for tensor in outputs}

    def can_place(part: Tensor, concat: Work, start: Size) -> bool:
        maker, channels = makers.get(part.memory), part.shape[1]
        if maker is None or part.memory in results:
            return False
        others = [reader for reader in readers[part.memory] if reader[1] is not concat]
        if len(others) < len(readers[part.memory]) - 1 or (others and start):
            return False
        if isinstance(maker.head, Slide):
            writes = maker.out.shape[-1] == channels
        else:
            writes = _joins_channels(maker.head) and maker.out.shape == part.shape and not start
        return writes and all(_reads_pixels(*reader, channels) for reader in others)

    for concat in (group.head for group in reversed(groups) if _joins_channels(group.head)):
        start: Size = 0
        for part in (operand.tensor for operand in concat.operands):
            if can_place(part, concat, start):
                memory.place(part, concat.out, start)
            start += part.shape[1]


def _joins_channels(work: Work) -> bool:
    is_concat = isinstance(work, Splice) and work.picks is None
    return is_concat and work.out.shape[2] == 1 and isinstance(work.out.shape[1], int)


def _reads_pixels(group: Group, work: Work, operand: Operand, channels: Size) -> bool:
    x = operand.tensor
    if not isinstance(group.head, Slide) or x.shape[-1:] != (channels,):
        return False
    if isinstance(work, Slide):
        return work.reads_last and operand is work.operands[0]
    return operand.fills(work.out.shape) and work.out.shape[-1] == channels
