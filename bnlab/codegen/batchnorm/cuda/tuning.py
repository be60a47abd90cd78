"""The free choices of the CUDA kernels. tools/tune_cuda.py measures them, and rewrites the table.

They are counts for one thread or one multiprocessor, so that grids scale with the device.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    apply_packs: int  # of each tensor, that a thread has in flight as it writes results
    sum_packs: int  # the same, as it sums
    resident_ahead: int  # packs that a thread prefetches
    split_ahead: int
    split_blocks: int  # that each multiprocessor gets, before a split's parts grow
    split_depth: int  # the most packs that a thread of a split sums
    capacity: int  # planes: resident threads that a multiprocessor is taken to hold
    strip: int  # columns: packs across a block of a split


# (family, direction, bytes of a value; float64 goes with float32)
TUNINGS = {
    ("planes", "forward", 4): Tuning(2, 4, 32, 16, 4, 16, 512, 8),
    ("planes", "forward", 2): Tuning(4, 4, 32, 16, 4, 16, 512, 8),
    ("planes", "backward", 4): Tuning(2, 2, 0, 0, 4, 16, 512, 8),
    ("planes", "backward", 2): Tuning(4, 2, 0, 0, 4, 16, 512, 8),
    ("columns", "forward", 4): Tuning(2, 4, 32, 8, 2, 64, 512, 8),
    ("columns", "forward", 2): Tuning(4, 4, 32, 8, 2, 64, 512, 8),
    ("columns", "backward", 4): Tuning(4, 4, 32, 0, 2, 64, 512, 8),
    ("columns", "backward", 2): Tuning(4, 2, 32, 0, 2, 64, 512, 8),
}
