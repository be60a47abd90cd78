"""One case: check every contender, then time those that are right."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from bnlab import torch_private
from bnlab.bench import networks, operators, timing
from bnlab.bench.cases import NETWORKS, TRAFFIC, BenchCase, library_of
from bnlab.bench.contest import Contest, TimedCall, UnsupportedError, tensors, worst_error

# On top of rounding to the dtype. Peers get more room, since leaving one out would flatter bnlab.
_OUR_SLACK, _PEER_SLACK = 1e-5, 1e-2
_TICKS = 0.03  # seconds by which the kernel's count of CPU time may be off


def _contest(case: BenchCase, device: str) -> Contest:
    if case.work in TRAFFIC:
        return operators.contest(case, device)
    return (networks.network if case.work in NETWORKS else networks.layer)(case, device)


def warm(case: BenchCase, device: str, peers: Collection[str]) -> None:
    """Fill the compile caches on disk, so that the timing process only has to load from them."""
    entries = _contest(case, device).entries
    for name in {"bnlab", "torch.compile"} & {"bnlab", *peers} & set(entries):
        try:
            entries[name]()()
        except Exception:  # `measure` meets it again, and records it
            continue


def measure(
    case: BenchCase, device: str, peers: Collection[str], rounds: int, starting: Callable[[str], None]
) -> dict[str, Any]:
    """The row of the record. `starting(name)` is told who runs next, so that a crash can be blamed."""
    contest = _contest(case, device)
    expected = contest.expected()
    results: dict[str, dict[str, Any]] = {}
    samplers: dict[tuple[str, str], timing.Sampler] = {}
    entries = {name: make for name, make in contest.entries.items() if library_of(name) in ("bnlab", *peers)}
    for name, make in entries.items():
        starting(name)
        result = results[name] = {}
        try:
            call = make()
            result["error"] = _checked(name, case, call(), expected)
            if name == "torch":
                result["ran"] = _dispatched(call)
            samplers[name, "call"] = timing.whole_calls(call, device)
            if device == "cuda" and case.work in TRAFFIC:
                samplers[name, "kernel"] = replay = _replay(call, case, TRAFFIC[case.work][0])
                result["past_l2"] = replay.past_l2
                for tensor in tensors(replay.results[-1]):  # a graph that missed a launch would look fast
                    tensor.fill_(math.nan)
                replay.graph.replay()
                _checked(name, case, replay.results[-1], expected)
        except Exception as error:
            samplers.pop((name, "kernel"), None)
            absent = isinstance(error, UnsupportedError) or "NOT_SUPPORTED" in str(error)
            result["skipped" if absent else "failed"] = f"{type(error).__name__}: {error}"[:300]
        if device == "cuda":
            torch.cuda.synchronize()  # an illegal access spoils the process: this ends it, on the right name
    del expected
    starting("copy")
    if case.work == "inference":
        for name, call in timing.copies(case.bytes, device).items():
            results[name] = {}
            if device == "cpu":
                samplers[name, "call"] = timing.whole_calls(call, device)
            else:
                samplers[name, "kernel"] = _replay(call, case, 2, call.args[0].numel())
    elif case.work == "nn" and device == "cpu":
        results["copy"] = {}
        samplers["copy", "call"] = timing.whole_calls(networks.copying_layer(case), device)
    start, others = time.perf_counter(), timing.others_cpu_seconds()
    for (name, clock), found in timing.interleave(samplers, rounds, lambda key: starting(key[0])).items():
        results[name][clock] = found
    busy = (timing.others_cpu_seconds() - others - _TICKS) / (time.perf_counter() - start)
    starting("bnlab")
    strategy = contest.strategy() if "call" in results["bnlab"] else None
    return {"strategy": strategy, "busy_cores": round(max(busy, 0), 2), "results": results}


def _replay(call: TimedCall, case: BenchCase, traffic: int, elements: int | None = None) -> timing.Replay:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return timing.Replay(call, elements or math.prod(case.shape), traffic * case.bytes, l2_bytes)


def _checked(name: str, case: BenchCase, result: Any, expected: Sequence[torch.Tensor]) -> float:
    error = worst_error(tensors(result), expected)
    limit = torch.finfo(getattr(torch, case.dtype)).eps
    limit = limit + _OUR_SLACK if library_of(name) == "bnlab" else 2 * limit + _PEER_SLACK
    if not error <= limit:
        raise ValueError(f"wrong result: off by {error:.3g} of the largest value, and {limit:.3g} is allowed")
    return float(f"{error:.2g}")


def _dispatched(call: TimedCall) -> str:
    """The operators under F.batch_norm that did the work: cuDNN's, or PyTorch's own."""
    names = torch_private.operators_run_by(call)
    return ", ".join(dict.fromkeys(name for name in names if "batch_norm" in name))
