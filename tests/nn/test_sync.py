"""Two gloo processes on loopback must match one process on the whole batch."""

import os
import subprocess
import sys

import pytest

from tests.nn.twins import torch

sync_worker = pytest.importorskip("tests.nn.sync_worker", reason="needs torch.distributed")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", sync_worker.__name__, str(rank), folder, request.param],
            cwd=request.config.rootpath,
            env=env,
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=480) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(2)]


@pytest.mark.parametrize("name", sync_worker.CASES)
def test_two_processes_match_one(name, ranks):
    layer, x, dy = sync_worker.problem(name)
    expected = sync_worker.run(layer.double(), layer, x.double(), dy.double())
    first, second = (rank[name] for rank in ranks)
    # Each process holds its own share of a parameter's gradient; DDP gives both the mean of the shares.
    actual = {
        "y": torch.cat([first["y"], second["y"]]),
        "dx": torch.cat([first["dx"], second["dx"]]),
        "grads": {key: grad + second["grads"][key] for key, grad in first["grads"].items()},
        "state": first["state"],
    }
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)


def test_only_the_layers_own_group_takes_part(ranks):
    for rank in ranks:
        assert rank["own group"].mean((0, 2, 3)).abs().max() < 1e-6


def test_eval_mode_needs_no_peer(ranks):
    assert ranks[0]["eval"] == (4, 3, 2, 2)


def test_every_process_gets_the_error(ranks):
    for rank in ranks:
        assert "more than 1 value per channel" in rank["one value"]
        assert "no second derivative" in rank["second derivative"]
