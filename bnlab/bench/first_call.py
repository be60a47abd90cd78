"""A script: one library loads an ONNX file and runs it, and nothing else is imported.

The arguments are the library, the file, the threads and the input's sizes.
"""

import json
import re
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np


def peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from that of the parent process.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(library: str, path: str, threads: int, *shape: int) -> None:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    call: Any
    if library == "bnlab":
        import bnlab.model

        bnlab.set_num_threads(threads)
        start = time.perf_counter()
        call = partial(bnlab.compile(path), x)
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        start = time.perf_counter()
        call = partial(
            onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, {"X": x}
        )
    call()
    seconds = time.perf_counter() - start
    call()  # onnxruntime plans its memory from the first call
    print(json.dumps({"first_call": round(seconds, 3), "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
