"""Groups arrays that share memory, so that copies of them share it too."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class Span:
    start: int
    bytes: int
    members: dict[int, int]  # each array's key, and its offset in the span

    @property
    def skew(self) -> int:
        """A fresh array starts at a multiple of 16. A view that does not must stay misaligned in its copy."""
        return self.start % 16


def spans(extents: Mapping[int, tuple[int, int]]) -> list[Span]:
    """`extents` holds each array's address and size in bytes."""
    found: list[Span] = []
    for key, (start, size) in sorted(extents.items(), key=lambda item: (not item[1][1], item[1][0])):
        if size and found and start < found[-1].start + found[-1].bytes:
            last = found[-1]
            last.members[key] = start - last.start
            last.bytes = max(last.bytes, start + size - last.start)
        else:
            found.append(Span(start, size, {key: 0}))
    return found
