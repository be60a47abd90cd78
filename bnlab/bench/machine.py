"""The hardware and versions that a record is tied to."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

import bnlab
from bnlab import peers
from bnlab.bench.cases import PEERS


def describe_machine(backend: str) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    hardware: dict[str, Any] = {"cpu": model[1] if model else platform.machine(), "cores": os.cpu_count()}
    versions = {"bnlab": bnlab.__version__, "python": platform.python_version(), "numpy": np.__version__}
    versions |= {n: peers.version(n) for n in PEERS[backend] if n in peers.NAMES and not peers.problem(n)}
    if backend == "cuda":
        import cupy

        runtime = cupy.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        hardware |= {
            "gpu": card["name"].decode(),
            "capability": f"{card['major']}.{card['minor']}",
            "sms": card["multiProcessorCount"],
            "l2_bytes": card["l2CacheSize"],
            "memory_bytes": card["totalGlobalMem"],
        }
        major, minor = divmod(runtime.driverGetVersion(), 1000)
        versions |= {"cupy": cupy.__version__, "driver's CUDA": f"{major}.{minor // 10}"}
    return {"hardware": hardware, "versions": versions}
