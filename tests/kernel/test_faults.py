"""Each kernel here has one planted fault, which the emulator must name."""

import os
import signal
import threading

import numpy as np
import pytest

import bnlab
from bnlab.errors import CompileError, KernelError


def kernel(body):
    return bnlab.Kernel(f"__global__ void k(const float* x, float* y, int n) {{\n{body}\n}}", "k")


def run(body, grid=2, block=64, n=100, **options):
    x, y = np.arange(1, 101, dtype="f"), np.zeros(100, "f")
    try:
        kernel("int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n" + body).launch(
            grid, block, x, y, n, **{"backend": "emulator"} | options
        )
    except KernelError:
        assert not y.any()
        raise
    return y


FAULTS = {
    "read past the end": (
        "y[i % n] = i < n + 1 ? x[i] : 0;",
        r"thread 36 of block 1 reads x\[100\].*100 elements",
    ),
    "write before the start": ("if (i < n) y[i - 1] = 1;", r"thread 0 of block 0 writes y\[-1\]"),
    "unsigned index": ("y[threadIdx.x - 1] = 1;", r"y\[4294967295\].*gone below zero"),
    "far past the end": ("if (i == 70) y[1000000] = 1;", r"thread 6 of block 1 writes y\[1000000\]"),
    "wild pointer": ("y[(long long)n << 36] = 1;", "outside every buffer"),
    "atomic past the end": ("atomicAdd(y + i, 1.0f);", r"atomically updates y\[100\]"),
    "vector past the end": ("if (!i) *(float4*)y = *(const float4*)(x + 100);", r"reads x\[100:104\]"),
    "shared index": ("__shared__ float s[63]; s[t] = 1;", r"thread 63 of block 0 uses index 63 of s"),
    "shared pointer": ("__shared__ float s[64], u[64]; float* p = s + n / 100; p[t] = 1;", r"writes s\[64\]"),
    "shared row": ("__shared__ float tile[9][7]; tile[t / 8][t % 8] = 1;", "index 7 of tile"),
    "local index": ("float a[4] = {}; a[t] = 1; y[i] = a[n % 4];", "thread 4 of block 0 uses index 4 of a"),
    "no dynamic size": ("extern __shared__ float d[]; d[t] = 1;", r"writes d\[0\].*shared="),
    "misaligned load": (
        "if (i == 1) y[0] = ((const float4*)(x + i))[0].y;",
        r"Misaligned.*thread 1 .* x\[1\].* 16",
    ),
    "misaligned store": (
        "if (i == 65) *(float2*)(y + i) = make_float2(1, 2);",
        r"Misaligned.*block 1 .* y\[65\]",
    ),
    "barrier in a branch": ("if (t < 32) __syncthreads();", "Divergent barrier.*thread 32 has returned"),
    "return before a barrier": (
        "if (i >= n) return; __syncthreads();",
        "block 1 waits.*thread 36 has returned",
    ),
    "two barriers": (
        "if (t % 2) __syncthreads();\nelse __syncthreads();",
        "thread 1 waits at another, on line 3",
    ),
    "uneven loop": ("for (int j = t; j < n; j += 64) __syncthreads();", "Divergent barrier"),
    "shuffle in a branch": (
        "if (t < 16) y[i] = __shfl_down_sync(~0u, x[t], 1);",
        "Divergent warp.*thread 16",
    ),
    "shuffle against barrier": ("if (t < 16) __syncwarp();\n__syncthreads();", "Divergent warp.*on line 4"),
    "mask without the lane": ("y[i] = __shfl_sync(0xffff, 1.0f, 0);", "thread 16 .* mask 0x0000ffff"),
    "shuffle width": ("y[i] = __shfl_sync(~0u, 1.0f, 0, 12);", "width 12"),
    "read after write": (
        "__shared__ float s[64]; s[t] = x[t];\nif (t == 63) y[blockIdx.x] = s[0];",
        r"Race.*Thread 63 of block 0 reads s\[0\], which thread 0 of block 0 writes.*\n  line 3.*\n  line 4",
    ),
    "write after read": (
        "__shared__ float s[64]; s[t] = x[t]; __syncthreads();\n"
        "float v = s[0]; if (t == 63) s[0] = 0; if (i < n) y[i] = v;",
        r"Race.*Thread 63 of block 0 writes s\[0\]",
    ),
    "warp in lockstep": (
        "volatile __shared__ float s[64]; s[t] = x[t]; __syncthreads();\n"
        "if (t < 32) for (int k = 32; k; k /= 2) s[t] += s[t + k];",
        "Race",
    ),
    "syncwarp between warps": (
        "__shared__ float s[64]; s[t] = x[t]; __syncwarp(); if (i < n) y[i] = s[t ^ 32];",
        "Race",
    ),
    "two writers": ("y[0] = x[t];", r"Race.*writes y\[0\]"),
    "sum over blocks": ("if (!t) y[0] += 1;", r"Race.*block 1 reads y\[0\].*block 0 writes.*any order"),
    "atomic then read": (
        "__shared__ float s; if (!t) s = 0; __syncthreads(); atomicAdd(&s, 1.0f); if (t == 1) y[i] = s;",
        "Race",
    ),
    "read of a running sum": ("if (i) y[i % n] = y[0]; else atomicAdd(y, 1.0f);", "Race.*atomically updates"),
    "narrow inside wide": (
        "__shared__ float4 s[64]; s[t] = make_float4(1, 2, 3, x[t]);\n"
        "if (t == 9) y[i] = ((float*)s)[n / 20];",
        "Race.*thread 1 of block 0 writes",
    ),
    "too much shared": ("__shared__ float a[8000], b[8000]; a[t] = b[t] = 1;", "64000 bytes of shared"),
    "assert": ("assert(i < n);", "thread 36 of block 1 found `i < n` false"),
    "trap": ("if (i == 3) __trap();", "thread 3 of block 0 called __trap"),
    "division by zero": ("if (i < n) y[i] = n / (i - 5);", "thread 5 of block 0 divides an integer by zero"),
    "wild jump": ("((void (*)())(long long)n)();", "Crash.*thread 0 of block 0"),
    "endless loop": ("while (i == 70 && n) {}", r"Timeout.*thread 6 of block 1.*\n  line 3"),
    "endless barriers": ("while (n) __syncthreads();", "Timeout.*block 0"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_named(name):
    body, message = FAULTS[name]
    if name == "division by zero" and os.uname().machine != "x86_64":
        pytest.skip("only x86 traps an integer division by zero")
    with pytest.raises(KernelError, match=message):
        run(body, timeout=0.3)


CLEAN = {
    "same value from all": "__shared__ float s; s = 7; __syncthreads(); y[0] = s;",
    "syncwarp in a warp": "__shared__ float s[64]; s[t] = 7; __syncwarp(); if (i < n) y[i] = s[t ^ 1];",
    "syncwarp in half a warp": (
        "__shared__ float s[64]; if (t < 16) { s[t] = 7; __syncwarp(0xffff); y[i] = s[t ^ 1]; }"
    ),
    "neighbouring bytes": "__shared__ char s[64]; s[t] = 7; __syncthreads(); if (i < n) y[i] = s[63 - t];",
    "compare and swap": (
        "int* p = (int*)y; int old = *p, seen; do { seen = old; old = atomicCAS(p, seen, "
        "__float_as_int(fmaxf(__int_as_float(seen), i % 8))); } while (old != seen);"
    ),
    "last block sums": (
        "if (!t) { y[1 + blockIdx.x] = 3 + blockIdx.x; __threadfence();"
        "if (atomicAdd(y + 9, 1.0f) == 1) y[0] = y[1] + y[2]; }"
    ),
    "last block, by a __device__ counter": (
        "static __device__ unsigned done; if (!t) { y[1 + blockIdx.x] = 3 + blockIdx.x; __threadfence();"
        "if (atomicInc(&done, 1) == 1) y[0] = y[1] + y[2]; }"
    ),
    "CUDA's own names": (
        "uint k = umin(7u, umax(n, 9u)); if (!i) y[0] = fminf(__umul24(k, 1), CUDART_INF_F);"
    ),
    "tables": (
        "static const float table[] = {7, 8}; float a[8]; a[t % 8] = table[t % 2]; if (!i) y[0] = a[n % 2];"
    ),
}


@pytest.mark.parametrize("name", CLEAN)
def test_sound_idiom_is_not_a_fault(name, cuda_backend):
    assert run(CLEAN[name], backend=cuda_backend)[0] == 7


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("__shared__ float s[4]; if (!i) y[0] = s[2];", r"reads shared s\[2\], which no thread has written"),
        ("float v = __shfl_down_sync(~0u, 1.0f, 16); if (!i) y[0] = v;", "outside the mask or the block"),
    ],
)
def test_undefined_value_is_nan_and_warned_of(body, message):
    with pytest.warns(RuntimeWarning, match=message):
        assert np.isnan(run(body, block=16)[0])


def test_endless_recursion_is_named():
    source = """
    __device__ float f(float* y, int n) { return n ? f(y, n + 2) * y[1] : 0; }
    __global__ void k(float* y) { y[0] = f(y, 1); }"""
    with pytest.raises(KernelError, match="overflowed its stack"):
        bnlab.Kernel(source, "k").launch(1, 1, np.zeros(2, "f"), backend="emulator")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 1025}, "at most 1024 threads, not 1025"),
        ({"block": (32, 32, 2)}, "not 2048"),
        ({"block": (1, 1, 65)}, "block.z is at most 64"),
        ({"grid": (1, 65536)}, "grid.y is at most 65535"),
        ({"grid": 2**31}, "grid.x is at most 2147483647"),
        ({"grid": 0}, "grid.x must be at least 1"),
        ({"shared": 49153}, "49152 bytes"),
    ],
)
def test_illegal_launch(options, message, cuda_backend):
    with pytest.raises(KernelError, match=f"Illegal launch.*{message}"):
        run("", backend=cuda_backend, **options)


def test_launch_bounds_are_enforced(cuda_backend):
    bounded = bnlab.Kernel("template <int N> __global__ void __launch_bounds__(2 * N, 1) k() {}", "k<32>")
    bounded.launch(1, 64, backend=cuda_backend)
    with pytest.raises(KernelError, match="Illegal launch"):
        bounded.launch(1, 65, backend=cuda_backend)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y[0] = z;", "z"),
        ("y[0] = 1 +;", "expected"),
        ("atomicAdd(y, x);", "atomicAdd|convert"),
        ("x[0] = 1;", ""),
    ],
)
def test_compile_error_is_at_the_users_line(line, message, cuda_backend):
    with pytest.raises(CompileError, match=f"kernel.cu:4: error: .*({message})") as caught:
        run(f"/* a */ __shared__ float s[4];\n{line}", backend=cuda_backend)
    assert f"line 4 | {line}" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('asm volatile("bar.sync 0;");', "inline PTX"),
        ("nvcuda::wmma::fill_fragment(y, 0);", "tensor cores"),
        ("y[0] = curand_uniform(0);", "curand_uniform.*libraries"),
        ("y[0] = *new float;", "allocation in a kernel"),
        ("y[0] = __shfl_down(1, 1);", "__shfl_down"),
        ("y[0] = tex2D<float>(0, 1, 1);", "textures"),
        ("k<<<1, 1>>>(x, y, n);", "launches"),
        ("y[0] = __vabsdiffs4(1, 2);", "__vabsdiffs4"),
    ],
)
def test_what_the_emulator_lacks_is_refused_by_name(line, name):
    with pytest.raises(CompileError, match=f"kernel.cu:3: .*{name}"):
        run(line)


def test_a_template_needs_its_arguments_and_a_function_its_body(cuda_backend):
    with pytest.raises(CompileError, match="template arguments"):
        bnlab.Kernel("template <class T> __global__ void k(T* y) {}", "k").compile(cuda_backend)
    with pytest.raises(CompileError):
        bnlab.Kernel("__device__ int f(); __global__ void k(int* y) { *y = f(); }", "k").compile(cuda_backend)


def test_a_launch_that_would_take_hours_is_refused():
    with pytest.raises(KernelError, match="legal, but too large for the emulator"):
        run("", grid=(65535, 65535))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "message"), [("wild pointer", "Crash"), ("endless barriers", "Timeout")])
def test_gpu_fault_spares_this_process(name, message):
    with pytest.raises(KernelError, match=message):
        run(FAULTS[name][0], backend="cuda", timeout=1)
    assert run(CLEAN["same value from all"], backend="cuda")[0] == 7


def test_interrupt_ends_the_kernel_and_the_next_launch_works():
    run(FAULTS["endless barriers"][0], n=0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(FAULTS["endless barriers"][0], timeout=60)
    signal.signal(signal.SIGINT, previous)
    assert run(CLEAN["same value from all"], backend="emulator")[0] == 7
