"""One case: check every contender, then time those that are right."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from bnlab import torch_private
from bnlab.bench import cnns, networks, operators, timing, training
from bnlab.bench.cases import NETWORKS, TRAFFIC, TRAINING_STEPS, BenchCase, library_of
from bnlab.bench.contest import Contest, TimedCall, UnsupportedError, tensors, worst_error, worst_norm_error
from bnlab.zoo.images import IMAGES

# Error allowed beyond the dtype's epsilon. Peers get more, since disqualifying one would flatter bnlab.
_OUR_SLACK, _PEER_SLACK = 1e-5, 1e-2
# A ReLU input within rounding of zero can have another sign in float64, which changes whole gradient terms.
_GRADIENT_SLACK = 5e-2
_TICKS = 0.03  # seconds by which /proc/stat, which counts in scheduler ticks, may be off


def _contest(case: BenchCase, device: str) -> Contest:
    if case.work in TRAFFIC:
        return operators.contest(case, device)
    if case.work in TRAINING_STEPS:
        return training.contest(case, device)
    if case.work in IMAGES:
        return cnns.contest(case, device)
    return (networks.network if case.work in NETWORKS else networks.layer)(case, device)


def warm(case: BenchCase, device: str, peers: Collection[str]) -> None:
    """Fill the compile caches on disk, so that the timing process only has to load from them."""
    entries = _contest(case, device).entries
    for name in {"bnlab", "torch.compile"} & {"bnlab", *peers} & set(entries):
        try:
            entries[name]()()
        except Exception:  # `measure` will hit the same error, and record it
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
            result["error"] = _checked(name, case, call(), expected, contest.gradients_from)
            if name == "torch":
                result["ran"] = _dispatched(call)
            if name in contest.fresh:
                timing.wait_for_idle_threads()
                result |= contest.fresh[name]()
            samplers[name, "call"] = timing.WholeCalls(call, device, contest.burst)
            if device == "cuda" and case.work in TRAFFIC:
                samplers[name, "kernel"] = replay = _replay(call, case, TRAFFIC[case.work][0])
                result["past_l2"] = replay.past_l2
                for tensor in tensors(replay.results[-1]):  # erased, to catch a graph that missed a launch
                    tensor.fill_(math.nan)
                replay.graph.replay()
                _checked(name, case, replay.results[-1], expected)
        except Exception as error:
            samplers.pop((name, "kernel"), None)
            absent = isinstance(error, UnsupportedError) or "NOT_SUPPORTED" in str(error)
            result["skipped" if absent else "failed"] = f"{type(error).__name__}: {error}"[:300]
        if device == "cuda":
            torch.cuda.synchronize()  # a sticky CUDA error must surface now, to be blamed on this name
    del expected
    starting("copy")
    if case.work == "inference":
        for name, call in timing.copies(case.bytes, device).items():
            results[name] = {}
            if device == "cpu":
                samplers[name, "call"] = timing.WholeCalls(call, device)
            else:
                samplers[name, "kernel"] = _replay(call, case, 2, call.args[0].numel())
    elif case.work == "nn" and device == "cpu":
        results["copy"] = {}
        samplers["copy", "call"] = timing.WholeCalls(networks.copying_layer(case), device)
    start, others = time.perf_counter(), timing.others_cpu_seconds()
    for (name, clock), found in timing.interleave(samplers, rounds, lambda key: starting(key[0])).items():
        results[name][clock] = found
        if device == "cpu" and isinstance(sampler := samplers[name, clock], timing.WholeCalls):
            results[name]["page_faults"] = round(statistics.median(sampler.page_faults))
    busy = (timing.others_cpu_seconds() - others - _TICKS) / (time.perf_counter() - start)
    starting("bnlab")
    strategy = contest.strategy() if "call" in results["bnlab"] else None
    return {"strategy": strategy, "busy_cores": round(max(busy, 0), 2), "results": results}


def _replay(call: TimedCall, case: BenchCase, traffic: int, elements: int | None = None) -> timing.Replay:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return timing.Replay(call, elements or math.prod(case.shape), traffic * case.bytes, l2_bytes)


def _checked(
    name: str,
    case: BenchCase,
    result: Any,
    expected: Sequence[torch.Tensor],
    gradients_from: int | None = None,
) -> float:
    actual = tensors(result)
    if gradients_from is not None:
        error = worst_norm_error(actual[gradients_from:], expected[gradients_from:])
        if not error <= _GRADIENT_SLACK:
            raise ValueError(
                f"wrong gradient: off by {error:.3g} of its norm, and {_GRADIENT_SLACK} is allowed"
            )
    error = worst_error(actual, expected[:gradients_from])
    limit = torch.finfo(getattr(torch, case.dtype)).eps
    limit = limit + _OUR_SLACK if library_of(name) == "bnlab" else 2 * limit + _PEER_SLACK
    if not error <= limit:
        raise ValueError(f"wrong result: off by {error:.3g} of the largest value, and {limit:.3g} is allowed")
    return float(f"{error:.2g}")


def _dispatched(call: TimedCall) -> str:
    """The operators under F.batch_norm that did the work: cuDNN's, or PyTorch's own."""
    names = torch_private.operators_run_by(call)
    return ", ".join(dict.fromkeys(name for name in names if "batch_norm" in name))
