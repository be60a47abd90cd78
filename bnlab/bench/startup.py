"""How long a user waits: for the import, for a first call, and for each command."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bnlab.bench.process import child_environment
from bnlab.dtypes import FLOAT32
from bnlab.show.progress import progress_bar

_WIDTH, _BLOCKS = 128, 20  # ResNet-18 has 20 BN layers
_TIMED = "import time\n{}\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
_IMPORTS = "import numpy as np, bnlab.functional\nx, p = np.ones((8, 16, 7, 7), 'f'), np.ones(16, 'f')"
_TWO_PASS = """import numpy as np
def batch_norm(x, scale, bias, mean, var, eps):
    scale, bias, mean, var = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in (scale, bias, mean, var))
    return (x - mean) / np.sqrt(var + eps) * scale + bias
"""
_SUM = """#include <cstdlib>
__global__ void count(float* total, int n) {
  if (blockIdx.x * blockDim.x + threadIdx.x < n) atomicAdd(total, 1.f);
}
int main(int, char** arguments) {
  const int n = atoi(arguments[1]);
  float* total;
  cudaMallocManaged(&total, sizeof *total);
  *total = 0;
  count<<<(n + 255) / 256, 256>>>(total, n);
  return cudaDeviceSynchronize() != cudaSuccess || *total != n;
}
"""

# what: the command, with {n} as 1 for the usual size or 10. Each run has an empty folder, `out`.
_MODEL = f"{_BLOCKS} blocks of Gemm, BN and ReLU"
COMMANDS = {
    "--help": "--help",
    "doctor": "doctor",
    "notebooks": "notebooks {out}",
    "reproduce": "reproduce",
    "check, a NumPy function": "check function.py:batch_norm --budget {budget}",
    "compare, a million values": "compare values{n}.npy values{n}.npy",
    "fixtures": "fixtures {out}",
    "misses": "misses",
    f"audit with inputs, {_MODEL}": "audit model{n}.onnx --inputs x.npy --backend {backend}",
    "fold, the same model": "fold model{n}.onnx {out}/folded.onnx",
    "bounds, the same model": "bounds model{n}.onnx --lower 0 --upper 0.001",
    "generate, the same model": "generate model{n}.onnx {out}",
    "run, the same model": "run model{n}.onnx x.npy --backend {backend}",
    "diff, the same model against itself": "diff model{n}.onnx model{n}.onnx --inputs x.npy",
    "cuda, a sum of 10,000 values, checked on the emulator": "cuda sum.cu --backend emulator -- {n}0000",
}


def measure(backend: str, threads: int, rounds: int) -> list[dict[str, Any]]:
    """Median seconds in fresh processes. Commands include Python's start, and find the compile cache warm."""
    from bnlab.verify.suite.entries import BUDGET

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_inputs(folder)

        def python(*arguments: str, cache: str = "cache") -> str:
            variables = {"BNLAB_CACHE_DIR": str(folder / cache), "BNLAB_NUM_THREADS": str(threads)}
            command, environment = [sys.executable, *arguments], child_environment(**variables)
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            if not (done.returncode == 1 and "misses" in arguments):  # the published tests do miss faults
                done.check_returncode()
            return done.stdout

        def inside(before: str, timed: str, cold: bool = False) -> float:
            cache = tempfile.mkdtemp(dir=folder) if cold else "cache"
            return float(python("-c", _TIMED.format(before, timed), cache=cache))

        def command(line: str, n: int) -> float:
            fields = {"n": n, "budget": BUDGET * n, "backend": backend, "out": tempfile.mkdtemp(dir=folder)}
            start = time.perf_counter()
            python("-m", "bnlab", *(word.format(**fields) for word in line.split()))
            return time.perf_counter() - start

        first_call = partial(inside, _IMPORTS, f"bnlab.batch_norm(x, p, p, p, p, backend={backend!r})")
        plan: list[tuple[str, float | None, dict[str, Callable[[], float]]]] = [
            ("import bnlab", 0.3, {"seconds": partial(inside, "", "import bnlab")}),
            ("first batch_norm call, compiling", 2, {"seconds": partial(first_call, cold=True)}),
            ("first batch_norm call, from the disk cache", 0.2, {"seconds": first_call}),
        ]
        for what, line in COMMANDS.items():
            sizes = {"seconds": 1, "ten_times": 10} if "{n}" in line or "{budget}" in line else {"seconds": 1}
            plan.append((f"bnlab {what}", None, {key: partial(command, line, n) for key, n in sizes.items()}))
        return [
            _row(what, target, clocks, rounds) for what, target, clocks in progress_bar(plan, desc="timing")
        ]


def _row(
    what: str, target: float | None, clocks: dict[str, Callable[[], float]], rounds: int
) -> dict[str, Any]:
    row: dict[str, Any] = {"what": what, "target": target}
    try:
        for key, clock in clocks.items():
            repeats = max(1, min(rounds, int(2 / clock())))  # the first run fills the caches
            row[key] = round(statistics.median(clock() for _ in range(repeats)), 4)
    except subprocess.CalledProcessError as error:
        row["failed"] = f"exit status {error.returncode}: {(error.stderr or error.stdout).strip()[-200:]}"
    return row


def _write_inputs(folder: Path) -> None:
    import onnx

    from bnlab.peers.engines import make_model

    rng = np.random.default_rng(0)
    (folder / "function.py").write_text(_TWO_PASS)
    (folder / "sum.cu").write_text(_SUM)
    np.save(folder / "x.npy", rng.standard_normal((8, _WIDTH), np.float32))
    for n in (1, 10):
        np.save(folder / f"values{n}.npy", rng.standard_normal((n * 1000, 1000), np.float32))
        nodes = []
        constants: dict[str, np.ndarray] = {}
        for i in range(n * _BLOCKS):
            parameters = {
                f"{name}{i}": rng.uniform(0.9, 1.1, _WIDTH) for name in ("scale", "bias", "mean", "var")
            }
            constants |= {f"w{i}": rng.standard_normal((_WIDTH, _WIDTH)) / _WIDTH**0.5, **parameters}
            nodes += [
                onnx.helper.make_node("Gemm", [f"x{i}", f"w{i}"], [f"linear{i}"]),
                onnx.helper.make_node("BatchNormalization", [f"linear{i}", *parameters], [f"norm{i}"]),
                onnx.helper.make_node("Relu", [f"norm{i}"], [f"x{i + 1}"]),
            ]
        constants = {name: value.astype(np.float32) for name, value in constants.items()}
        model = make_model(nodes, FLOAT32, {"x0": [None, _WIDTH]}, nodes[-1].output, constants)
        onnx.save(onnx.shape_inference.infer_shapes(model), folder / f"model{n}.onnx")
