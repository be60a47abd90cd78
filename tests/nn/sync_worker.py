"""One of two gloo processes: `python -m tests.nn.sync_worker RANK FOLDER DEVICE`. Saves what it saw."""

import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import bnlab
from tests.nn.twins import Unfused, scramble, torch

# name: the layer's options, the samples of each process, and the data's shape after the batch axis.
CASES = {
    "unequal": ({}, (5, 2), (3, 4, 5)),
    "second empty": ({}, (4, 0), (3, 4, 5)),
    "first empty": ({"momentum": None}, (0, 4), (3, 4, 5)),
    "both empty": ({}, (0, 0), (3, 4, 5)),
    "one value each": ({"eps": 0.5}, (1, 1), (3, 1, 1)),
    "bare": ({"affine": False, "track_running_stats": False}, (1, 3), (3, 4, 5)),
    "far from zero": ({}, (3, 4), (3, 4, 5)),
    "channels last": ({}, (3, 2), (3, 4, 5)),
    "fused": ({}, (2, 3), (3, 4, 5)),
    "compiled": ({}, (2, 3), (3, 4, 5)),
    "ddp": ({}, (2, 3), (3, 4, 5)),
}


def problem(name):
    """A PyTorch layer, and x and dy for the whole batch."""
    torch.manual_seed(0)
    options, sizes, rest = CASES[name]
    layer = scramble((Unfused if name == "fused" else torch.nn.BatchNorm2d)(3, **options))
    x, dy = torch.randn(2, sum(sizes), *rest)
    x = x + torch.arange(len(x)).view(-1, 1, 1, 1) + (1e4 if name == "far from zero" else 0)
    return layer, x.contiguous(memory_format=torch.channels_last) if name == "channels last" else x, dy


def run(layer, call, x, dy):
    x = x.detach().requires_grad_()
    y = call(x)
    y.backward(dy)
    grads = {name: p.grad for name, p in layer.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, "grads": grads, "state": layer.state_dict()}


def run_part(name, rank, device):
    layer, *whole = problem(name)
    if name == "fused":
        state, layer = layer.state_dict(), bnlab.nn.BatchNormAct2d(3)
        layer.load_state_dict(state)
    call = layer = bnlab.nn.SyncBatchNorm.convert_sync_batchnorm(layer).to(device)
    if name == "compiled" and device == "cpu":  # on a GPU, test_cuda.py compiles it over NCCL
        call = torch.compile(layer, fullgraph=True, backend="aot_eager")
    if name == "ddp":
        call = torch.nn.parallel.DistributedDataParallel(layer)
    return run(layer, call, *(t.split(CASES[name][1])[rank].to(device) for t in whole))


def error_of(action):
    try:
        action()
    except bnlab.BnlabError as error:
        return str(error)
    return "no error"


def main(rank, folder, device):
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=4)
    )
    seen = {name: run_part(name, rank, device) for name in CASES}
    alone = [dist.new_group([r]) for r in range(2)][rank]
    layer = bnlab.nn.SyncBatchNorm(3, device=device)
    x = (torch.randn(4, 3, 2, 2, device=device) + rank).requires_grad_()
    seen["own group"] = bnlab.nn.SyncBatchNorm(3, process_group=alone, device=device)(x).detach()
    seen["one value"] = error_of(lambda: layer(x[:rank, :, :1, :1]))
    seen["second derivative"] = error_of(lambda: torch.autograd.grad(layer(x).sum(), x, create_graph=True))
    if rank == 0:  # would wait for ever if eval mode communicated
        seen["eval"] = layer.eval()(x).shape
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
