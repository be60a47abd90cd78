"""Clocks: bursts of whole Python calls, replays of CUDA graphs, and the memory bandwidth of a copy."""

import math
import os
import resource
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bnlab.bench.contest import TimedCall

Sampler = Callable[[], float]  # takes one sample, and returns seconds per call

_BURST = {"cpu": 4e-3, "cuda": 1e-3}  # seconds of calls in one sample
_LONG_CALL = 0.02  # seconds; a call longer than this, and than five bursts, needs no warm-up burst
_MOST_SETS = 64


def wait_for_idle_threads(patience: float = 0.5) -> None:
    """Thread pools spin for a while after their work, and would take cores from the next library."""
    nap, deadline = 0.005, time.perf_counter() + patience  # longer than a tick, when CPU time is updated
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def others_cpu_seconds() -> float:
    """CPU seconds used so far by other processes, or stolen by a hypervisor. Always 0 except on Linux."""
    if sys.platform != "linux":
        return 0
    user, nice, system, _, _, irq, soft, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + irq + soft + stolen) / os.sysconf("SC_CLK_TCK") - time.process_time()


def _device_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class WholeCalls:
    """Times calls back to back, as a user's loop would make them: allocation and freeing included."""

    def __init__(self, call: TimedCall, device: str, burst: float | None = None) -> None:
        self.device, self.burst = device, burst or _BURST[device]
        self.timer = timeit.Timer(call, timer=_device_clock if device == "cuda" else time.perf_counter)
        self.seconds = self.timer.timeit(1)
        self.page_faults: list[float] = []  # a call, in each sample

    def __call__(self) -> float:
        if self.device == "cpu":
            wait_for_idle_threads()
        if self.seconds < max(_LONG_CALL, 5 * self.burst):
            self._burst()
        before = _page_faults()
        calls = self._burst()
        self.page_faults.append((_page_faults() - before) / calls)
        return self.seconds

    def _burst(self) -> int:
        """The number of calls comes from the last burst's time, so one slow start can't shorten them all."""
        calls = math.ceil(self.burst / self.seconds)
        self.seconds = self.timer.timeit(calls) / calls
        return calls


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Replay:
    """Kernel time with no Python in it: a CUDA graph of calls on rotating copies of the large tensors.

    The copies cover L2 three times over, so that no call finds its data there. Tensors too small for
    that in 64 copies are timed in cache, and `past_l2` is then false.
    """

    def __init__(self, call: TimedCall, elements: int, moved: int, l2_bytes: int) -> None:
        sets = min(max(2, math.ceil(3 * l2_bytes / moved)), _MOST_SETS)
        self.past_l2 = (sets - 1) * moved > l2_bytes

        def copy(value: Any) -> Any:
            return value.clone() if isinstance(value, torch.Tensor) and value.numel() == elements else value

        self.calls = [
            partial(call.func, *map(copy, call.args), **{k: copy(v) for k, v in call.keywords.items()})
            for _ in range(sets)
        ]
        self.count = sets * math.ceil(8 / sets)
        self.results: list[Any] = [None] * sets  # held, so that the outputs rotate too
        self.graph = torch.cuda.CUDAGraph()
        self.calls[0]()
        # Not torch.cuda.graph, which collects garbage and empties the allocator at each capture.
        torch.cuda.synchronize()
        self.graph.capture_begin()
        try:
            for index in range(self.count):
                self.results[index % sets] = self.calls[index % sets]()
        finally:
            self.graph.capture_end()

    def __call__(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / self.count


def interleave(
    samplers: Mapping[Any, Sampler], rounds: int, starting: Callable[[Any], None]
) -> dict[Any, Any]:
    """One sample of each a round, in an order that shifts, so that drift affects all equally."""
    keys = list(samplers)
    samples: dict[Any, list[float]] = {key: [] for key in keys}
    for shift in range(rounds):
        for index in range(len(keys)):
            starting(key := keys[(index + shift) % len(keys)])
            samples[key].append(samplers[key]())
    return {key: summary(values) for key, values in samples.items()}


def summary(seconds: list[float]) -> dict[str, float]:
    """The median, and the interquartile range as a share of it."""
    low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
    return {"median": float(f"{median:.4g}"), "spread": round((high - low) / median, 3)}


def copies(size: int, device: str) -> dict[str, TimedCall]:
    """Ways to copy `size` bytes into memory that exists, on all the threads. The fastest one counts."""
    source, target = (torch.rand(math.ceil(size / 4), device=device) for _ in range(2))
    ways: dict[str, TimedCall] = {"copy": partial(torch.Tensor.copy_, target, source)}
    if device == "cpu":  # memcpy uses non-temporal stores for large blocks, which can be faster
        pool = ThreadPoolExecutor(threads := torch.get_num_threads())
        parts = [np.array_split(t.numpy(), threads) for t in (target, source)]
        ways["copy-memcpy"] = partial(lambda: list(pool.map(np.copyto, *parts)))
    return ways


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written a second, far past every cache."""
    size = 2**30 if device == "cuda" else 2**28
    samplers = {name: WholeCalls(call, device) for name, call in copies(size, device).items()}
    return 2 * size / min(found["median"] for found in interleave(samplers, 5, lambda _: None).values())
