"""Races are found, and the published ways of putting threads in order raise no alarm."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnlab
from bnlab.errors import KernelError
from tests.kernel.planted import Cases

HELPERS = """
struct Pair { float sum, count; };
__device__ Pair merge(Pair a, Pair b) { return {a.sum + b.sum, a.count + b.count}; }
__device__ float total, table[64];
__device__ Pair pair;
__device__ unsigned tickets;
template <class T> __device__ T& slot() { static __device__ T value; return value; }
__device__ float warp_sum(float v) {
  for (int k = 16; k; k /= 2) v += __shfl_down_sync(~0u, v, k);
  return v;
}
__device__ Pair block_merge(Pair mine, Pair* stage) {
  __syncthreads();
  stage[threadIdx.x] = mine;
  for (int k = 32; k; k /= 2) {
    __syncthreads();
    if (threadIdx.x < k) stage[threadIdx.x] = merge(stage[threadIdx.x], stage[threadIdx.x + k]);
  }
  __syncthreads();
  const Pair all = stage[0];
  __syncthreads();
  return all;
}
__device__ void raise(float* address, float value) {
  int old = *(int*)address, assumed;
  while (__int_as_float(old) < value) {
    old = atomicCAS((int*)address, assumed = old, __float_as_int(value));
    if (old == assumed) break;
  }
}"""
PARTS = "if (t) return; y[1 + blockIdx.x] = 1 + blockIdx.x;"
GATHER = "y[0] = y[1] + y[2] + y[3] + y[4];"
SUM = "__shared__ float s;"
FLAG = "volatile int* flag = counters;"
TAIL = "__shared__ float s[64]; s[t] = 1; __syncthreads(); volatile float* v = s; if (t >= 32) return;"


def message(producer, consumer, release="__threadfence();", acquire="__threadfence();", data="y[1]"):
    """One thread passes 10 to another, behind a volatile flag."""
    return (
        f"{FLAG} if (i == {producer}) {{ {data} = 10; {release} *flag = 1; }}"
        f"if (i == {consumer}) {{ while (!*flag) {{}} {acquire} y[0] = {data}; }}"
    )


RACES = {
    "zeroed by the first thread": (f"{SUM} if (!t) s = 0; atomicAdd(&s, x[t]);", r"updates s\[0\], which"),
    "zeroed by the last thread": (f"{SUM} if (t == 63) s = 0; atomicAdd(&s, x[t]);", "__syncthreads"),
    "zeroed by all": (f"{SUM} s = 0; atomicAdd(&s, x[t]);", r"s\[0\]"),
    "zeroed behind a warp barrier": (f"{SUM} if (!t) s = 0; __syncwarp(); atomicAdd(&s, 1.f);", "Thread 32"),
    "bins zeroed by their owners": (
        "__shared__ int bins[64]; bins[t] = 0; atomicAdd(bins + t / 2, 1);",
        r"bins\[0\]",
    ),
    "zeroed by block 0": (
        "if (!i) y[0] = 0; __syncthreads(); atomicAdd(y, 1.f);",
        "block 1 .* before the launch",
    ),
    "maximum, then its use": (
        "atomicMax(counters, i); if (i < n) y[i] = x[i] / (1 + counters[0]);",
        r"counters\[0\]",
    ),
    "read by the last thread": (
        f"{SUM} if (!t) s = 0; __syncthreads(); atomicAdd(&s, 1.f); if (t == 63) y[blockIdx.x] = s;",
        r"s\[0\]",
    ),
    "read by the last block": ("if (!t) atomicAdd(y, 1.f); if (i == 192) y[1] = y[0];", r"y\[0\]"),
    "read, then exchanged": ("atomicExch(y, y[0] + 1);", r"y\[0\]"),
    "block atomics across blocks": ("atomicAdd_block(y, 1.f);", "only within its block"),
    "ticket not tested": (
        f"{PARTS} __threadfence(); atomicAdd(counters, 1); if (blockIdx.x == 3) {GATHER}",
        r"y\[\d\]",
    ),
    "ticket with no fence": (f"{PARTS} if (atomicAdd(counters, 1) == 3) {GATHER}", r"y\[1\]"),
    "fence after the ticket": (
        f"{PARTS} int k = atomicAdd(counters, 1); __threadfence(); if (k == 3) {GATHER}",
        r"y\[1\]",
    ),
    "fence of the block only": (
        f"{PARTS} __threadfence_block(); if (atomicAdd(counters, 1) == 3) {GATHER}",
        r"y\[1\]",
    ),
    "a counter for each block": (
        f"{PARTS} __threadfence(); if (atomicAdd(counters + blockIdx.x, 1) + blockIdx.x == 3) {GATHER}",
        r"y\[1\]",
    ),
    "another thread's write, no barrier": (
        "if (t == 5) y[1 + blockIdx.x] = 1; if (t < 63) return;"
        f"__threadfence(); if (atomicAdd(counters, 1) == 3) {GATHER}",
        r"y\[1\]",
    ),
    "atomic sum and ticket, no fence": (
        "if (t) return; atomicAdd(y + 1, 1.f); if (atomicAdd(counters, 1) == 3) y[0] = y[1];",
        r"y\[1\]",
    ),
    **{
        f"volatile flag, {name}, {producer} to {consumer}": (
            message(producer, consumer, **fences),
            "A flag needs a __threadfence",
        )
        for producer, consumer in [(0, 40), (40, 0), (0, 64)]
        for name, fences in {
            "no release": {"release": ""},
            "no acquire": {"acquire": ""},
            "data after the fence": {"release": "__threadfence(); y[1] = 9;"},
            "volatile data, no acquire": {"acquire": "", "data": "((volatile float*)y)[1]"},
        }.items()
    },
    "volatile flag, block release": (message(0, 64, release="__threadfence_block();"), "will not do"),
    "volatile flag, block acquire": (message(0, 64, acquire="__threadfence_block();"), "will not do"),
    "volatile flag not tested": (message(0, 64).replace("while (!*flag) {}", "int f = *flag;"), r"y\[1\]"),
    "volatile counter between fences": (
        f"{FLAG} if (t) return; __threadfence(); *flag = *flag + 1; __threadfence();",
        "`volatile` alone orders nothing",
    ),
    "volatile stores after fences": (f"{FLAG} __threadfence(); if (!t) *flag = i + 1;", r"counters\[0\]"),
    "volatile warp tail": (
        f"{TAIL} v[t] += v[t + 32]; v[t] += v[t + 16]; v[t] += v[t + 8];",
        "lockstep.*Volta.*__shfl_down_sync.*__syncwarp",
    ),
    "volatile warp tail with fences": (
        f"{TAIL} for (int k = 32; k; k /= 2) {{ __threadfence_block(); v[t] += v[t + k]; }}",
        "lockstep",
    ),
    "dropped read": (
        "__shared__ float s[64]; s[t] = 1; __syncthreads(); float v = s[63 - t]; s[t] = 2; if (!n) y[0] = v;",
        r"s\[\d+\]",
    ),
    "same value, then another": ("y[0] = 1; if (i == 255) y[0] = 2;", r"y\[0\]"),
    "read, then the same value from all": ("if (!i) y[1] = y[0]; y[0] = 7;", r"y\[0\]"),
    "two readers, and the first writes": (
        "float v = y[0]; if (t < 32) { __syncwarp(t % 2 ? 0xaaaaaaaa : 0x55555555); if (!i) y[0] = v + 1; }",
        r"y\[0\]",
    ),
    "__device__ scalar": ("total += x[t];", "byte 0 of total"),
    "__device__ array": ("table[t] = i;", "block 1 writes byte 0 of table"),
    "__device__ zeroed": ("if (!i) total = 0; atomicAdd(&total, 1.f);", "byte 0 of total"),
    "__device__ struct": ("pair = merge(pair, {1, 1});", r"of pair.*\n  line \d+ \| pair = merge"),
    "static of a template": ("slot<int>() += 1;", "static variable|value"),
    "struct from a call": (
        "__shared__ Pair p; if (!t) p = {}; __syncthreads(); Pair a = p; p = merge(a, {1, 1});",
        r"p\[0\].*\n  line \d+ \| __shared__ Pair p",
    ),
}

# Each leaves 10 in y[0].
SOUND = {
    "zeroed, with a barrier": (
        f"{SUM} if (!t) s = 0; __syncthreads(); atomicAdd_block(&s, 1.f); __syncthreads();"
        "if (!t) atomicAdd(y, s / 128 * 5);"
    ),
    "last block, counter reset": (
        "__shared__ bool last; if (!t) { y[1 + blockIdx.x] = 1 + blockIdx.x; __threadfence();"
        "last = atomicInc(&tickets, gridDim.x) == gridDim.x - 1; } __syncthreads();"
        "if (!last) return; float v = warp_sum(t < 4 ? y[1 + t] : 0); if (!t) y[0] = v, tickets = 0;"
    ),
    "every thread fences": (
        "if (t == 37) y[1 + blockIdx.x] = 1 + blockIdx.x; __threadfence(); __syncthreads();"
        f"if (!t && atomicAdd(counters, 1) == 3) {GATHER}"
    ),
    "one thread fences for all": (
        "if (t == 37) y[1 + blockIdx.x] = 1 + blockIdx.x; __syncthreads();"
        f"if (t) return; __threadfence(); if (atomicAdd(counters, 1) == 3) {GATHER}"
    ),
    "ticket passed by a shuffle": (
        "if (t >= 32) return; int k = 0; if (!t) { y[1 + blockIdx.x] = 1 + blockIdx.x; __threadfence();"
        f"k = atomicAdd(counters, 1); }} if (__shfl_sync(~0u, k, 0) == 3 && t == 9) {GATHER}"
    ),
    "two levels of tickets": (
        f"{PARTS} __threadfence(); if (!atomicAdd(counters + 1 + blockIdx.x / 2, 1)) return;"
        f"__threadfence(); if (atomicAdd(counters, 1)) {GATHER}"
    ),
    "atomic sum and ticket": (
        "if (t < 5) atomicAdd(y + 1, .5f); __threadfence(); __syncthreads();"
        "if (!t && atomicAdd(counters, 1) == 3) y[0] = y[1], y[1] = 0;"
    ),
    "the last ticket resets": "if (atomicAdd(counters, 1) == 255) counters[0] = 0, y[0] = 10;",
    "lock": (
        "if (t < 20) { while (atomicCAS(counters, 0, 1)) {} __threadfence(); y[0] += .125f;"
        "__threadfence(); atomicExch(counters, 0); }"
    ),
    "wait for a later thread": (
        f"{SUM} __shared__ int flag; if (!t) flag = 0; __syncthreads();"
        "if (t == 63) { s = 10; __threadfence_block(); atomicExch(&flag, 1); }"
        "if (!i) { while (!atomicAdd(&flag, 0)) {} __threadfence_block(); y[0] = s; }"
    ),
    **{f"volatile flag, {a} to {b}": message(a, b) for a, b in [(0, 1), (1, 0), (40, 0), (0, 255)]},
    "volatile flag and volatile data": message(3, 64, data="((volatile float*)y)[1]"),
    "volatile flag set, atomic poll": message(40, 0).replace("!*flag", "!atomicAdd(counters, 0)"),
    "atomic flag set, volatile poll": message(40, 0).replace("*flag = 1", "atomicExch(counters, 1)"),
    "volatile flag in shared memory": (
        f"{SUM} __shared__ volatile int flag; if (!t) flag = 0; __syncthreads();"
        "if (t == 63) { s = 10; __threadfence_block(); flag = 1; }"
        "if (t < 40) { int f = flag; while (!f) f = flag; __threadfence_block(); y[0] = s; }"
    ),
    "one thread polls for its block": (
        f"{FLAG} if (i == 5) y[1] = 10; __syncthreads(); if (!i) {{ __threadfence(); *flag = 1; }}"
        "if (!t) while (!*flag) {} __syncthreads(); __threadfence(); if (t == 9) y[0] = y[1];"
    ),
    "volatile flag passed to and fro": (
        f"{FLAG} if (i == 0 || i == 33) for (int turn = i > 0; turn < 10; turn += 2) {{"
        "while (*flag != turn) {} __threadfence(); y[0] += 1; __threadfence(); *flag = turn + 1; }"
    ),
    "lock with a volatile unlock": (
        f"{FLAG} if (t < 20) {{ while (*flag || atomicCAS(counters, 0, 1)) {{}} __threadfence();"
        "y[0] += .125f; __threadfence(); *flag = 0; }"
    ),
    "volatile warp tail with __syncwarp": (
        f"{TAIL} for (int k = 32; k; k /= 2) {{ float sum = v[t] + v[t + k]; __syncwarp(); v[t] = sum;"
        "__syncwarp(); } if (!t) y[0] = v[0] - 54;"
    ),
    "chained scan": (
        "if (t) return; while (atomicAdd(counters, 0) < blockIdx.x) {} __threadfence();"
        "y[0] += 1 + blockIdx.x; __threadfence(); atomicAdd(counters, 1);"
    ),
    "maximum by CAS, leaving early": "raise(y, (i * 7) % 11);",
    "maximum, if it is one": (
        "if (i % 11 > counters[0]) atomicMax(counters, i % 11); __threadfence(); __syncthreads();"
        "if (!t && atomicAdd(counters + 1, 1) == 3) y[0] = counters[0];"
    ),
    "a flag raised by all, twice": "y[0] = 10; __syncthreads(); if (t % 3) y[0] = 10;",
    "a result stored after barriers": (
        "__shared__ Pair stage[64]; stage[t] = block_merge({1, 1}, stage); __syncthreads();"
        "if (!i) y[0] = stage[63].sum - 54;"
    ),
}
NO_RETRY = "const int old = counters[0]; y[i] = atomicCAS(counters, old, old + 1) == old;"
CASES = Cases(HELPERS, {name: body for name, (body, _) in RACES.items()} | SOUND | {"no retry": NO_RETRY})


@pytest.mark.parametrize("name", RACES)
def test_race_is_named(name):
    with pytest.raises(KernelError, match=f"Race in k.*({RACES[name][1]})"):
        CASES.run(name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SOUND)
def test_published_idiom_is_clean(name, cuda_backend):
    assert [CASES.run(name, backend=cuda_backend)[0] for _ in range(2)] == [10, 10]


def test_a_compare_and_swap_can_fail():
    assert CASES.run("no retry", grid=1).sum() == 1


def test_a_variable_takes_each_launch_once_and_none_of_a_failed_one():
    source = """
    __device__ int launches, tickets;
    __global__ void k(int* y, int at) {
      __threadfence();
      if (atomicAdd(&tickets, 1) == 2) tickets = 0, y[0] = ++launches, y[at] += 0;
    }"""
    kernel, y = bnlab.Kernel(source, "k"), np.zeros(1, "i")
    kernel.launch(3, 1, y, 0, backend="emulator")
    with pytest.raises(KernelError, match="Out-of-bounds"):
        kernel.launch(3, 1, y, 1, backend="emulator")
    kernel.record(3, 1, y, 0)
    assert y == 2


def test_a_spin_wait_can_be_recorded():
    y = np.zeros(2, "f")
    source = f"__global__ void k(float* y, int* counters) {{ int i = threadIdx.x; {message(1, 0)} }}"
    assert bnlab.Kernel(source, "k").record(1, 2, y, np.zeros(1, "i")).bytes_written == 12
    assert y[0] == 10


def test_variables_belong_to_their_kernel_and_outlive_the_child():
    source = """
    __device__ int counts[3] = {5, 6, 7}, *cursor;
    __global__ void k(int* y, int crash) {
      if (!cursor) cursor = counts;
      ++*cursor++;
      while (crash) {}
      for (int j = 0; j < 3; j++) y[j] = counts[j];
    }"""
    kernel, y = bnlab.Kernel(source, "k"), np.zeros(3, "i")
    kernel.launch(1, 1, y, 0, backend="emulator")
    with pytest.raises(KernelError, match="Timeout"):
        kernel.launch(1, 1, y, 1, backend="emulator", timeout=0.05)
    kernel.launch(1, 1, y, 0, backend="emulator")
    assert y.tolist() == [6, 7, 7]
    bnlab.Kernel(source, "k").launch(1, 1, y, 0, backend="emulator")
    assert y.tolist() == [6, 6, 7]
    kernel.launch(1, 1, y, 0, backend="emulator")
    assert y.tolist() == [6, 7, 8]


def test_two_kernels_of_one_text_have_their_own_variables(cuda_backend):
    source, y = "__device__ int calls; __global__ void k(int* y) { *y = ++calls; }", np.zeros(1, "i")
    first, second, seen = bnlab.Kernel(source, "k"), bnlab.Kernel(source, "k"), []
    for kernel in first, first, second, first:
        kernel.launch(1, 1, y, backend=cuda_backend)
        seen.append(y.item())
    assert seen == [1, 2, 1, 3]


# Each thread of 2 blocks of 2 warps follows a script: a row for each step, with a barrier or none after it.
SCRIPTED = bnlab.Kernel(
    """
__global__ void k(const int* script, const int* barriers, int steps, int* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  for (int step = 0; step < steps; step++) {
    const int what = script[step * 128 + i];
    int v = 0;
    if (what == 1) v = *y;
    if (what == 2) *y = 1000 * (step * 128 + i + 1) + v;
    if (what == 3) atomicAdd(y, 1);
    if (barriers[step] == 1) __syncwarp();
    if (barriers[step] == 2) __syncthreads();
  }
}""",
    "k",
)
STEP = st.tuples(st.sampled_from([0, 1, 31, 32, 63, 64, 127]), st.sampled_from([1, 2, 3]), st.integers(0, 2))


@settings(max_examples=400)
@given(st.lists(STEP, min_size=2, max_size=5), st.booleans())
def test_a_race_is_reported_exactly_when_two_accesses_are_unordered(steps, one_block):
    steps = [(thread % 64 if one_block else thread, *rest) for thread, *rest in steps]
    script, barriers = np.zeros((len(steps), 128), "i"), np.array([step[2] for step in steps], "i")
    racy = False
    for b, (thread, what, _) in enumerate(steps):
        script[b, thread] = what
        for a, (other, did, _) in enumerate(steps[:b]):
            reach = (1, 32, 64)[barriers[a:b].max()]
            racy |= thread // reach != other // reach and not what == did != 2
    try:
        with warnings.catch_warnings(action="error"):
            SCRIPTED.launch(2, 64, script, barriers, len(steps), np.zeros(1, "i"), backend="emulator")
        reported = ""
    except KernelError as error:
        reported = str(error)
    assert reported.startswith("Race") == racy == bool(reported)
