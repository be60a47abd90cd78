"""The free choices of the CUDA kernels. tools/tune_cuda.py measures them, and rewrites the table.

They are counts for one thread or one multiprocessor, so that grids scale with the device.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    apply_packs: int  # packs of each tensor that a thread loads at once, when it writes results
    sum_packs: int  # the same, when it sums
    resident_ahead: int  # packs that a thread of a resident kernel prefetches
    split_ahead: int  # the same for a split
    split_blocks: int  # blocks that each multiprocessor gets, before a split's parts are made longer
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
