"""Makes a failing case small and plain, and makes the cases around it that show what matters."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

from bnlab.verify.cases import Case
from bnlab.verify.suite.data import STRETCHED
from bnlab.verify.suite.entries import fit

SHORT_SUM = 24


def shrink(case: Case, fails: Callable[[Case], bool], plain: Case, ranks: Sequence[int], budget: int) -> Case:
    """A case that still fails, as near to `plain` in its options and as small as bisection finds."""
    if case.data == "periodic" or not case.spatial:
        return case
    least = min(case.count, 1 if case.mode in ("inference", "backward_eval") else 2)

    def bad(candidate: Case) -> bool:
        return candidate.count >= least and fails(candidate)

    for _ in range(2):
        for axis in sorted(range(len(case.shape)), key=lambda axis: case.shape[axis]):
            case = _smallest(case, axis, bad, budget)
        for rank in sorted(ranks):
            if rank < len(case.shape) and bad(lower := case.but(shape=fit(case.shape, [rank]))):
                case = lower
        for option in ("opset", "dtype", "dy_layout", "layout", "absent", "eps", "momentum", "data", "seed"):
            simpler = case.but(**{option: getattr(plain, option)})
            simpler = simpler.but(magnitude=plain.magnitude) if option == "data" else simpler
            if simpler != case and (option != "data" or case.count <= SHORT_SUM) and bad(simpler):
                case = simpler
    return _mildest(case, bad) if case.data in STRETCHED else case


def _mildest(case: Case, bad: Callable[[Case], bool]) -> Case:
    """The power of ten nearest to 1 that still fails."""
    last = round(math.log10(case.magnitude))
    steps = [case.but(magnitude=float(f"1e{k}")) for k in range(0, last, 1 if last > 0 else -1)]
    return [*steps, case][bisect.bisect_left(steps, True, key=bad)]


def _smallest(case: Case, axis: int, bad: Callable[[Case], bool], budget: int) -> Case:
    def at(size: int) -> Case:
        return case.but(shape=(*case.shape[:axis], size, *case.shape[axis + 1 :]))

    high = case.shape[axis]
    for size in range(1, min(high, 9)):
        if bad(at(size)):
            return at(size)
    # The suite's sizes sit just past the usual limits, so one less often passes.
    if high <= 9 or not any(
        bad(at(size)) for size in (high - 1, high - 2, high * 3 // 4)[: 3 if high < 1 << 15 else 1]
    ):
        return case
    low = 8
    while high - low > (high // 16 if 1 << 17 <= at(high).size <= budget else 1):  # large runs are slow
        middle = (low + high) // 2
        low, high = (low, middle) if bad(at(middle)) else (middle, high)
    return at(high)


def reshaped(case: Case, shape: Sequence[int]) -> Case:
    """Long sums get the data that sums exactly."""
    other = case.but(shape=shape)
    long = other.mode != "inference" and other.count > SHORT_SUM
    return other.but(data="exact") if long and other.data == "plain" else other


def neighbours(case: Case, ranks: Sequence[int], budget: int) -> Iterator[Case]:
    """The same amount of work on other axes, and each axis a little larger."""
    n, c, inner = *case.shape[:2], math.prod(case.shape[2:])
    shapes: list[tuple[int, ...]] = [(1, c, n * inner), (n * inner, c), (c + 1, n, inner), (n * c * inner, 1)]
    shapes = [fit(shape, ranks) for shape in shapes] + [fit(case.shape, [rank]) for rank in ranks]
    for axis, size in enumerate(case.shape):
        for larger in (size + 1, size + 2, size + 3, 2 * size, 2 * size + 5, 4 * size):
            shapes.append((*case.shape[:axis], larger, *case.shape[axis + 1 :]))
    work = 0
    for shape in dict.fromkeys(shapes):
        if (
            case.size
            and case.spatial
            and case.data != "periodic"
            and math.prod(shape) <= budget
            and work < 1 << 20
        ):
            other = reshaped(case, shape)
            work += other.size
            yield other
