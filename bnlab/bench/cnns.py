"""The contests of whole CNNs: against the ONNX engines on the CPU, and against PyTorch's cuDNN on a GPU."""

import copy
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

import bnlab
from bnlab.bench.cases import BenchCase, is_listed_cnn
from bnlab.bench.contest import Contest, TimedCall, engine, random_tensor
from bnlab.bench.process import child_environment
from bnlab.errors import BackendError
from bnlab.runtime.cache import cached
from bnlab.zoo.cnns import build
from bnlab.zoo.images import IMAGES

_BURST = 0.025  # seconds; so that only a call of over 0.125 s starts with sleeping threads and a cold cache
_COMPILED_AFRESH = BenchCase("resnet18", (1, *IMAGES["resnet18"]))


@lru_cache(maxsize=1)
def exported(name: str) -> tuple[nn.Module, Path]:
    """The network, and its file from `bnlab.export`, which is slow enough to keep in the compile cache."""
    module, weights = build(name), hashlib.sha256()
    for tensor in module.state_dict().values():
        weights.update(tensor.numpy())
    key = (repr(module), weights.hexdigest(), str(IMAGES[name]), torch.__version__, bnlab.__version__)
    return module, cached(key, ".onnx", partial(bnlab.export, module, torch.ones(2, *IMAGES[name])))


def _resized(path: Path, shape: tuple[int, ...], static_batch: bool) -> onnx.ModelProto:
    model = onnx.load(path)
    del model.graph.value_info[:]
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis or static_batch:
            dim.dim_value = shape[axis]
    return model


def _with_global_pools(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime leaves its blocked layout for PyTorch's ReduceMean, but not for GlobalAveragePool."""
    for node in model.graph.node:
        if node.op_type == "ReduceMean" and onnx.helper.get_node_attr_value(node, "keepdims"):
            node.op_type = "GlobalAveragePool"
            del node.attribute[:]
    return model


def contest(case: BenchCase, device: str) -> Contest:
    original, path = exported(case.work)
    x = random_tensor(case, device, torch.Generator(device).manual_seed(0))
    ours, theirs = (partial(_resized, path, case.shape, static) for static in (False, True))
    entries: dict[str, Callable[[], TimedCall]] = {
        "bnlab": lambda: partial(bnlab.compile(ours()), x.numpy() if device == "cpu" else x)
    }
    fresh: dict[str, Callable[[], dict[str, Any]]] = {}

    def eager(layout: torch.memory_format) -> TimedCall:
        torch.backends.cudnn.benchmark = True
        module = copy.deepcopy(original).to(device, memory_format=layout)  # type: ignore[call-overload]
        return partial(module, x.contiguous(memory_format=layout))

    def session(name: str, model: Callable[[], onnx.ModelProto]) -> TimedCall:
        return engine(name, model(), {"X": x.numpy()})

    if device == "cuda":
        entries["torch"] = partial(eager, torch.contiguous_format)
        if x.ndim == 4:
            entries["torch-nhwc"] = partial(eager, torch.channels_last)
    else:
        files: dict[str, Callable[[], onnx.ModelProto]] = {"": theirs}
        if (
            sum(node.op_type == "ReduceMean" for node in theirs().graph.node) > 1
        ):  # gates, and not just the head
            files["-pools"] = lambda: _with_global_pools(theirs())
        for name in ("onnxruntime", "openvino"):
            entries |= {name + variant: partial(session, name, model) for variant, model in files.items()}
        if is_listed_cnn(case):
            fresh = {"bnlab": partial(_fresh, "bnlab", ours, case)}
            fresh["onnxruntime"] = partial(_fresh, "onnxruntime", theirs, case)
    return Contest(
        lambda: [copy.deepcopy(original).to(device).double()(x.double())], entries, burst=_BURST, fresh=fresh
    )


def _fresh(library: str, model: Callable[[], onnx.ModelProto], case: BenchCase) -> dict[str, Any]:
    """The first call's seconds and the peak memory, in a process that has done nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model(), path := Path(folder, "model.onnx"))

        def run(**variables: str) -> dict[str, Any]:
            script = Path(__file__).with_name("first_call.py")
            arguments = [script, library, path, torch.get_num_threads(), *case.shape]
            done = subprocess.run(
                [sys.executable, "-P", *map(str, arguments)],
                env=child_environment(**variables),
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise BackendError(
                    f"a fresh process ended with status {done.returncode}: {done.stderr[-200:]}"
                )
            return json.loads(done.stdout)

        found = run()
        if library == "bnlab" and case == _COMPILED_AFRESH:
            found["first_call_compiling"] = run(BNLAB_CACHE_DIR=f"{folder}/cache")["first_call"]
        return found
