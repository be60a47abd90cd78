"""The child process that compiles or times. It receives a job, and sends events as JSON.

In its own process, a peer's crash loses one result, and the caller's threads and allocator are untouched.
"""

import json
import sys
from typing import Any

import torch

import bnlab
from bnlab.bench import allocator, measure, timing
from bnlab.bench.cases import BenchCase
from bnlab.bench.machine import describe_machine
from bnlab.runtime.process import connect_to_parent


def main(device: str, threads: int, role: str) -> None:
    jobs, send = connect_to_parent()

    def emit(**event: Any) -> None:
        send(json.dumps(event))

    torch.set_num_threads(threads)
    bnlab.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("The GPU benchmark needs a CUDA build of PyTorch, and this one sees no GPU.")
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs can't be captured on the default stream
    if role == "time":
        emit(machine=describe_machine(device))
    job: dict[str, Any] = next(jobs, {})
    if job.get("allocator") == "no-mmap":
        allocator.turn_mmap_off()
    if job.get("copy"):
        emit(copy_bandwidth=timing.copy_bandwidth(device))
    for text, names in job.get("cases", []):
        case = BenchCase.parse(text)
        if role == "warm":
            measure.warm(case, device, names)
            emit(case=text)
        else:
            emit(starting="set-up")
            emit(
                case=text, row=measure.measure(case, device, names, job["rounds"], lambda n: emit(starting=n))
            )
        if device == "cuda":
            torch.cuda.empty_cache()  # frees the CUDA graphs' memory pools


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
