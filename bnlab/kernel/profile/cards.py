"""How many blocks of a kernel a card's multiprocessor holds, given what NVIDIA's compiler makes of it."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from bnlab.errors import InputError
from bnlab.kernel import nvidia
from bnlab.kernel.profile.advice import Finding
from bnlab.runtime.emulator.preprocess import Source, Unit
from bnlab.show import Displayable, Document, Text
from bnlab.show.request import WARP


class Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared: int  # KB, at the largest carve-out


# From the CUDA guide's table of compute capabilities, and cuda_occupancy.h.
LIMITS = {
    75: Multiprocessor(32, 16, 64),
    80: Multiprocessor(64, 32, 164),
    86: Multiprocessor(48, 16, 100),
    89: Multiprocessor(48, 24, 100),
    90: Multiprocessor(64, 32, 228),
    100: Multiprocessor(64, 32, 228),
    120: Multiprocessor(48, 24, 100),
}
_CARDS = {
    75: "T4, RTX 2060, RTX 2070, RTX 2080",
    80: "A100, A30",
    86: "A10, A10G, A40, RTX 3060, RTX 3070, RTX 3080, RTX 3090",
    89: "L4, L40, L40S, RTX 4060, RTX 4070, RTX 4080, RTX 4090",
    90: "H100, H200, GH200",
    100: "B200",
    120: "RTX 5060, RTX 5070, RTX 5080, RTX 5090",
}
_PARTITIONS, _REGISTERS, _REGISTER_UNIT = 4, 16384, 256  # a warp's registers lie in one partition
_RESERVED = 1024  # bytes of shared memory that each block leaves to the driver, from sm_80 on
_REGISTER_COUNT, _STACK_SIZE = 0x2F, 0x12  # attributes in a cubin's .nv.info
_ADVICE = {
    "registers": "Keep fewer values alive, as by unrolling less, or cap them with __launch_bounds__.",
    "shared memory": "Use smaller tiles, or more threads for each.",
    "blocks": "Use larger blocks: 128 to 256 threads.",
    "warps": "Use a block size that divides the multiprocessor's threads, such as 256.",
}


@dataclass(frozen=True)
class Occupancy(Displayable):
    """The most that a multiprocessor can hold. A small grid may not fill it."""

    card: str
    arch: str
    threads: int  # in a block
    registers: int  # for each thread
    shared: int  # bytes for each block, static and dynamic
    local: int  # bytes of stack for each thread: spilled registers, and arrays that are not in registers
    blocks: int
    warps: int
    occupancy: float  # those warps, over the most
    limit: str  # "warps", "blocks", "registers" or "shared memory"

    @property
    def findings(self) -> list[Finding]:
        found = []
        if self.occupancy <= 0.5:
            text = f"The limit on {self.limit} holds occupancy at {self.occupancy:.0%}."
            text += " The launch would fail." * (not self.blocks)
            found.append(Finding("occupancy", 0, text, _ADVICE[self.limit]))
        if self.local:
            text = f"Each thread has {self.local:,} bytes of local memory, which is as slow as global memory."
            advice = (
                "Index local arrays only by constants, and leave room for registers. printf needs some too."
            )
            found.append(Finding("local memory", 0, text, advice))
        return found

    def summary(self) -> str:
        return (
            f"On {self.card} ({self.arch}), by NVIDIA's compiler: {self.registers} registers a thread, "
            f"{self.shared:,} bytes of shared memory a block. A multiprocessor holds {self.blocks} × "  # noqa: RUF001
            f"{self.threads} threads: {self.occupancy:.0%} occupancy, at the limit on {self.limit}."
        )

    def document(self) -> Document:
        return Document("", self.summary(), *(Text(f"{f.text} {f.advice}") for f in self.findings))


def capability(card: str) -> int:
    """75 for "T4" or "sm_75"."""
    words = re.findall(r"[A-Z0-9]+", str(card).upper().replace("RTX", "RTX ").replace("SM_", "SM"))
    for number, names in _CARDS.items():
        if {name.split()[-1] for name in (*names.split(", "), f"SM{number}")} & set(words):
            return number
    known = "; ".join(f"sm_{number}: {names}" for number, names in _CARDS.items())
    raise InputError(f"No card is known as {card!r}. Name one of these, or its architecture. {known}.")


def occupancy(
    source: Source | Unit, name: str, card: str, block: Sequence[int], shared: int = 0
) -> Occupancy:
    number, threads = capability(card), math.prod(block)
    registers, static, local = _resources(source, name, number)
    limit, blocks = resident_blocks(number, threads, registers, static + shared)
    warps = blocks * -(-threads // WARP)
    share = warps / LIMITS[number].warps
    return Occupancy(
        card, f"sm_{number}", threads, registers, static + shared, local, blocks, warps, share, limit
    )


def resident_blocks(number: int, threads: int, registers: int, shared: int) -> tuple[str, int]:
    """The tightest limit, and the blocks that it allows."""
    most, warps = LIMITS[number], -(-threads // WARP)
    shared = _round_up(shared + _RESERVED, 128) if number >= 80 else _round_up(shared, 256)
    limits = {
        "warps": most.warps // warps,
        "blocks": most.blocks,
        "registers": _REGISTERS // _round_up(registers * WARP, _REGISTER_UNIT) * _PARTITIONS // warps,
        "shared memory": most.shared * 1024 // shared if shared else most.blocks,
    }
    return min(limits.items(), key=lambda item: item[1])


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@lru_cache(maxsize=64)
def _resources(source: Source | Unit, name: str, number: int) -> tuple[int, int, int]:
    """The registers, static shared memory and stack that ptxas wrote into the cubin, which is an ELF file."""
    cubin, symbol, _ = nvidia.build(source, name, f"sm_{number}")
    start, entry, count, names = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    headers = [struct.unpack_from("<I20xQQ", cubin, start + i * entry) for i in range(count)]

    def string(at: int) -> str:
        return cubin[at : cubin.index(0, at)].decode()

    sections = {string(headers[names][1] + label): (at, size) for label, at, size in headers}
    at, size = sections[".symtab"]
    labels = struct.iter_unpack("<I20x", cubin[at : at + size])
    index = [string(sections[".strtab"][0] + label) for (label,) in labels].index(symbol)
    attributes = {}
    at, size = sections[".nv.info"]
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, at)
        length *= form == 4  # the other forms hold their value in place of a length
        if length == 8 and (pair := struct.unpack_from("<Ii", cubin, at + 4))[0] == index:
            attributes[attribute] = pair[1]
        at += 4 + length
    shared = sections.get(f".nv.shared.{symbol}", (0, 0))[1] - _RESERVED * (number >= 90)
    return attributes[_REGISTER_COUNT], max(shared, 0), max(attributes.get(_STACK_SIZE, 0), 0)
