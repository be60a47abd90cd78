"""Which lanes share a request: random nests of branches and loops, against a warp run in lockstep."""

import random
from collections import Counter

import numpy as np
import pytest

import bnlab
from bnlab.runtime import cxx


class Nest:
    """Writes each statement as CUDA, and as a function from the lanes that enter it to those that leave."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.requests, self.sectors = Counter(), Counter()

    def emit(self, text):
        self.lines.append(text)
        return len(self.lines)

    def value(self, depth, limit):
        """A number below `limit` that depends on the lane and on every enclosing loop's counter."""
        a, b = self.random.randrange(1, 64), self.random.randrange(7, 13)
        text = f"(t * {a} + {' + '.join(f'{k + 2} * i{k}' for k in range(depth)) or 0}) % {b} % {limit}"
        return (
            text,
            lambda t, counters: (t * a + sum((k + 2) * i for k, i in enumerate(counters))) % b % limit,
        )

    def body(self, depth, room):
        parts = [self.statement(depth, room) for _ in range(self.random.randint(1, 3))]
        if not room:
            parts.append(self.access())

        def run(lanes, counters, skipped):
            for part in parts:
                lanes = part(lanes, counters, skipped)
            return lanes

        return run

    def access(self):
        line = self.emit("sum += x[t];")

        def run(lanes, counters, skipped):
            self.requests[line] += bool(lanes)
            self.sectors[line] += len({t // 8 for t in lanes})
            return lanes

        return run

    def statement(self, depth, room):
        kinds = ["access"] + ["if", "for", "do"] * bool(room) + ["continue", "break"] * bool(depth)
        kind = self.random.choice(kinds)
        if kind == "access":
            return self.access()
        text, value = self.value(depth, 3)
        if kind in ("continue", "break"):
            self.emit(f"if ({text} == 2) {kind};")

            def jump(lanes, counters, skipped):
                leaving = {t for t in lanes if value(t, counters) == 2}
                skipped |= leaving if kind == "continue" else set()
                return lanes - leaving

            return jump
        if kind == "if":
            self.emit(f"if ({text}) {{")
            then, _, otherwise = self.body(depth, room - 1), self.emit("} else {"), self.body(depth, room - 1)
            self.emit("}")
            return lambda lanes, counters, skipped: (
                then(taken := {t for t in lanes if value(t, counters)}, counters, skipped)
                | otherwise(lanes - taken, counters, skipped)
            )
        i = f"i{depth}"
        self.emit(f"for (int {i} = 0; {i} < {text}; {i}++) {{" if kind == "for" else f"{{ int {i} = 0; do {{")
        inner = self.body(depth + 1, room - 1)
        self.emit("}" if kind == "for" else f"}} while (++{i} < {text}); }}")

        def loop(lanes, counters, skipped):
            inside = lanes
            for turn in range(3):
                inside = {t for t in inside if turn < value(t, counters) or (kind == "do" and not turn)}
                inside = inner(inside, (*counters, turn), resumed := set()) | resumed
            return lanes

        return loop


def compare(seed, nests):
    nest = Nest(seed)
    nest.emit("__global__ void k(const volatile int* x, int* y) {")
    nest.emit("int t = threadIdx.x, sum = 0;")
    for _ in range(nests):
        run = nest.body(0, 3)
        for warp in range(2):
            run(set(range(32 * warp, 32 * warp + 32)), (), set())
    nest.emit("y[t] = sum; }")
    accesses = bnlab.Kernel("\n".join(nest.lines), "k").record(1, 64, np.ones(64, "i"), np.zeros(64, "i"))
    got = {row.line: (row.requests, row.moved // 32) for row in accesses.lines if row.buffer == "x"}
    wanted = {line: (count, nest.sectors[line]) for line, count in nest.requests.items() if count}
    return got, wanted, nest.lines


def test_random_nests_of_branches_and_loops():
    got, wanted, _ = compare(0, 8)
    assert len(wanted) > 50
    assert got == wanted


shapes = bnlab.Kernel(
    """
__device__ __attribute__((noinline)) int fetch(const int* x, int i) { return x[i]; }
__device__ int depth(const int* x, int t, int n) { return n ? depth(x, t, n - 1) * x[t] : 1; }
__global__ void k(const int* x, int* y, int shape, int n) {
  int t = threadIdx.x, sum = 0;
  if (shape == 0)  // the halves take turns: counting each lane's own n-th access would pair them up
    for (int i = 0; i < n; i++) if ((t / 16 + i) % 2) sum += x[32 * i + t];
  if (shape == 1)
    for (int i = 0; i < n; i++) for (int j = 0; j <= t % 2; j++) sum += x[32 * (2 * i + j) + t];
  if (shape == 2) {
    if (t < 16) sum += fetch(x, t);
    sum += fetch(x, 32 + t);
  }
  if (shape == 3) sum = depth(x, t, t % n);
  if (shape == 4 && t % 2) {
    if (t > 16) return;
    sum = x[t];
  }
  if (shape == 5)
    for (int i = 0; i < n; i++) {
      if ((t + i) % 2) sum += x[32 * i + t];
      __syncthreads();
    }
  if (shape == 6) {
    int i = 0;
    while (fetch(y, 32) + i < n) {
      if ((t + i++) % 2) continue;
      sum += x[32 * i + t];
    }
  }
  y[t] = sum;
}""",
    "k",
)


@pytest.mark.parametrize(
    ("shape", "requests", "sectors"),
    [(0, 4, 8), (1, 8, 32), (2, 2, 6), (3, 3, 12), (4, 1, 2), (5, 4, 16), (6, 4, 16)],
    ids=["turns", "nested loops", "calls", "recursion", "early return", "barrier", "continue"],
)
def test_lanes_meet_again(shape, requests, sectors):
    if shape == 6 and "__clang__" in cxx.identity(cxx.compiler()):
        pytest.skip("Clang makes two nested loops of this one")
    accesses = shapes.record(1, 32, np.ones(256, "i"), np.zeros(33, "i"), shape, 4)
    assert (accesses.total("requests", "x"), accesses.total("moved", "x")) == (requests, 32 * sectors)
    assert accesses.total("requests", "y", "write") == 1


@pytest.mark.slow
def test_a_trace_is_bounded():
    source = "__global__ void k(volatile int* x) { for (int i = 0; i < 1 << 25; i++) x[0]; }"
    with pytest.raises(bnlab.BnlabError, match="too long between barriers"):
        bnlab.Kernel(source, "k").record(1, 1, np.ones(1, "i"), timeout=100)
