"""A program's constants as one block of bytes, which the header holds or a file does."""

from dataclasses import dataclass

import numpy as np

from bnlab.codegen.program import Buffer, Program

_ALIGNMENT = 64


@dataclass(frozen=True)
class Weights:
    data: bytes
    offsets: dict[Buffer, int]

    @classmethod
    def of(cls, program: Program) -> "Weights":
        data, offsets = bytearray(), {}
        for buffer in program.constants:
            assert buffer.data is not None
            offsets[buffer] = len(data)
            data += buffer.data.tobytes() + bytes(-buffer.data.nbytes % _ALIGNMENT)
        return cls(bytes(data) or bytes(_ALIGNMENT), offsets)  # C++ has no empty arrays

    @property
    def words(self) -> np.ndarray:
        return np.frombuffer(self.data, np.uint32)

    @property
    def checksum(self) -> int:
        """Each word times an odd number, summed modulo 2^64, so that any one changed word shows."""
        return int((self.words * np.arange(1, 2 * self.words.size, 2, dtype=np.uint64)).sum())
