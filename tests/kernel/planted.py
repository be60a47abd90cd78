"""Many small kernels in one text, so that a table of cases costs one compilation."""

import functools

import numpy as np

import bnlab

N = 100


class Cases:
    """Each body sees x (1 to 100), y and counters (zeros), n = 100, its thread t and its global index i."""

    def __init__(self, helpers, bodies):
        self.names = list(bodies)
        head = "const float* x, float* y, int* counters, int n"
        functions = "".join(
            f"__device__ void case{k}({head}, int t, int i) {{\n{body}\n}}\n"
            for k, body in enumerate(bodies.values())
        )
        calls = "".join(
            f"if (which == {k}) case{k}(x, y, counters, n, t, i);\n" for k in range(len(self.names))
        )
        self.source = (
            f"{helpers}\n{functions}__global__ void k({head}, int which) {{\n"
            f"const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{calls}}}"
        )

    @functools.cached_property
    def kernel(self):
        return bnlab.Kernel(self.source, "k")

    def run(self, name, grid=4, block=64, backend="emulator"):
        x, y, counters = np.arange(1, N + 1, dtype="f"), np.zeros(N, "f"), np.zeros(16, "i")
        self.kernel.launch(grid, block, x, y, counters, N, self.names.index(name), backend=backend, timeout=2)
        return y
