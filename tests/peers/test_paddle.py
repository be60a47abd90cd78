import json

import numpy as np
import pytest

import bnlab
from bnlab import peers
from bnlab.peers import cudnn_api, cudnn_limits
from bnlab.reproduce import launch_models, paddle


@pytest.fixture
def pretend_gpu(host_cupy, monkeypatch):
    monkeypatch.setattr(paddle.runtime, "problem", lambda name: None)


def test_the_case(cli, cuda_backend):
    done = cli("reproduce", "paddle", "--backend", cuda_backend, "--budget-mb", 1, "--json")
    assert done.code == 0, done
    found = json.loads(done.out)["cases"][0]["details"]
    assert found["models_backend"] == cuda_backend
    failed = {(trial["design"], trial["batch"]) for trial in found["trials"] if trial["problem"]}
    assert failed == {("batch on threads", n) for n in (1025, 65535, 65536)} | {("batch on grid.y", 65536)}
    assert all(ones < 1e-6 and random > 0.1 for ones, random in found["blind"].values())
    cudnn = found["cudnn"]
    if cuda_backend == "cuda" and not peers.problem("cudnn"):
        assert (cudnn["status"], len(cudnn["limits"])) == (cudnn_api.SUCCESS, 24)
        assert cudnn["error"] < 1e-5
    else:
        assert cudnn["not_run"]
        assert cudnn["status"] is None


def test_without_a_gpu_it_says_that_cudnn_was_not_run(cli, mock_cudnn):
    done = cli("reproduce", "paddle", "--backend", "cpu", "--cudnn", mock_cudnn)
    assert done.code == 0
    assert "cuDNN 5.1.5 was not run" in done.out
    assert "880801" in done.out


def test_a_missing_library_is_bad_input(cli, tmp_path):
    done = cli("reproduce", "paddle", "--cudnn", tmp_path / "libcudnn.so.5")
    assert done.code == 2
    assert "Can't load cuDNN" in done.err


def test_an_old_cudnn_shows_its_refusal_and_its_limit(mock_cudnn, pretend_gpu):
    found = paddle.call_cudnn(mock_cudnn, budget_mb=0.5)
    assert (found.ok, found.status, found.error) == (True, "CUDNN_STATUS_NOT_SUPPORTED", None)
    assert "1024 (NOT_SUPPORTED)" in str(found)
    assert ">= 1365" in str(found)


def test_success_that_writes_nothing_is_caught(mock_cudnn, pretend_gpu, monkeypatch):
    monkeypatch.setattr(cudnn_limits, "forward_inference", lambda *_: cudnn_api.SUCCESS)
    found = paddle.call_cudnn(mock_cudnn, budget_mb=0)
    assert not found.ok
    assert "does not occur" not in str(found)


@pytest.mark.parametrize("batch", [1024, 1025])
def test_paddles_dispatch_steers_round_an_old_cudnn(mock_cudnn, host_cupy, batch):
    x, *parameters = launch_models.random_arguments((batch, 5, 1, 1))
    y = np.full_like(x, np.nan)
    launch_models.paddle_dispatch(cudnn_api.load(mock_cudnn), "emulator", x, y, *parameters)
    np.testing.assert_allclose(y, bnlab.reference.batch_norm(x, *parameters), atol=1e-5)


def test_a_model_that_passes_where_it_should_not_fails_the_case():
    findings = paddle.Findings(
        paddle.Cudnn(not_run="no GPU"), "emulator", [launch_models.Trial("a", 1025, None, False)], {}
    )
    assert not findings.ok
