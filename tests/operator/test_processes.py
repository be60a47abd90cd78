"""Threads, forks, the compile cache under stress, and machines that lack a compiler or a GPU."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import bnlab
from bnlab.runtime import cxx
from tests.operator.judge import Problem

IMPORTS = "import bnlab, os, sys\nfrom tests.operator.judge import Problem\n"
ONE_CALL = "Problem.draw((4, 3, 2, 2)).check_inference('cpu')"


@pytest.fixture
def python(request):
    """Starts a script in a process group of its own, and ends that group after the test."""
    started = []

    def start(script, **env):
        process = subprocess.Popen(
            [sys.executable, "-c", IMPORTS + script],
            cwd=request.config.rootpath,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def finish(process, status=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


def test_calls_from_several_threads(backend):
    shapes = [(8, 4, 48, 48), (3000, 24)] * 4
    problems = [Problem.draw(shape, seed=seed) for seed, shape in enumerate(shapes)]

    def run(p):
        results = p.check_inference(backend), *p.check_train(backend), *p.check_backward(backend)
        return [a.tobytes() for a in results]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, problems * 3))
    assert together == [run(p) for p in problems] * 3


FORK = """
import signal, threading
bnlab.set_num_threads(2)
p = Problem.draw((8, 8, 64, 64))
p.check_all(BACKEND)
stop = threading.Event()

def keep_busy():
    while not stop.is_set():
        bnlab.batch_norm_train(p.x, p.scale, p.bias, backend=BACKEND)

threading.Thread(target=keep_busy, daemon=True).start()
statuses = []
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        p.check_all(BACKEND)
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
print(statuses)
"""


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_a_child_forked_in_the_middle_of_a_call(where, python):
    assert "[0, 0, 0, 0, 0]" in finish(python(FORK.replace("BACKEND", repr(where))))


TORCH_FORK = """
import signal, torch
torch.set_num_threads(2)
bnlab.set_num_threads(2)
x = torch.randn(8, 8, 64, 64).relu()  # PyTorch's OpenMP threads have now run
if WARM:
    bnlab.batch_norm_train(x, None, None)
if (child := os.fork()) == 0:
    signal.alarm(60)
    y = bnlab.batch_norm_train(x, None, None)[0].numpy()
    os._exit(int(abs(y - bnlab.reference.batch_norm_train(x.numpy(), None, None)[0]).max() > 1e-5))
print("status", os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("warm", [False, True])
def test_tensors_in_a_child_forked_after_openmp_has_run(warm, python):
    pytest.importorskip("torch", reason="the threads are PyTorch's")
    assert "status 0" in finish(python(TORCH_FORK.replace("WARM", str(warm))))


def test_the_thread_count_changes_no_bit():
    problems = [Problem.draw(shape) for shape in [(8, 3, 96, 96), (16, 32, 20, 20), (30000, 8)]]
    before, found = bnlab.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            bnlab.set_num_threads(count)
            found.append(
                [a.tobytes() for p in problems for a in p.check_train("cpu") + p.check_backward("cpu")]
            )
    finally:
        bnlab.set_num_threads(before)
    assert found[0] == found[1] == found[2]


@pytest.fixture
def watched(tmp_path):
    """An empty cache, and a compiler that logs each link, and on request spoils it and kills its caller."""
    script = tmp_path / "c++"
    script.write_text(
        f'#!/bin/sh\n{shlex.join(cxx.compiler())} "$@" || exit\n'
        'case " $* " in *" -shared "*)\n'
        '  echo link >> "$LINKS"\n'
        "  for last; do :; done\n"
        '  if [ -n "$DIE" ]; then echo half > "$last"; kill -9 $PPID; fi\n'
        "esac\n"
    )
    script.chmod(0o755)
    return {
        "CXX": shlex.quote(str(script)),
        "BNLAB_CACHE_DIR": tmp_path / "cache",
        "LINKS": tmp_path / "links",
    }


def test_processes_share_a_cold_cache_and_survive_its_damage(python, watched):
    for process in [python(ONE_CALL, **watched) for _ in range(3)]:
        finish(process)
    links = watched["LINKS"].read_text()
    finish(python(ONE_CALL, **watched))
    assert watched["LINKS"].read_text() == links

    for library in watched["BNLAB_CACHE_DIR"].rglob("*.so"):
        library.write_bytes(library.read_bytes()[:1000])
    finish(python(ONE_CALL, **watched))
    assert watched["LINKS"].read_text() > links


def test_a_kill_in_the_middle_of_a_write_leaves_the_cache_usable(python, watched):
    finish(python(ONE_CALL, **watched, DIE=1), -signal.SIGKILL)
    finish(python(ONE_CALL, **watched))


REFUSED = """
try:
    Problem.draw((4, 3, 2, 2)).check_inference({!r})
except bnlab.BnlabError as error:
    print(error)
    sys.exit(2)
"""


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_no_compiler(where, python, tmp_path):
    message = finish(python(REFUSED.format(where), PATH=tmp_path, CXX="", BNLAB_CACHE_DIR=tmp_path), 2)
    assert "No C++ compiler" in message
    assert "install g++" in message


def test_no_gpu(python):
    message = finish(python(REFUSED.format("cuda"), CUDA_VISIBLE_DEVICES=""), 2)
    assert "GPU" in message
    assert "emulator" in message


def test_a_cache_that_cannot_be_written(python, tmp_path):
    (file := tmp_path / "file").touch()
    assert "BNLAB_CACHE_DIR" in finish(python(REFUSED.format("cpu"), BNLAB_CACHE_DIR=file), 2)


def test_a_call_imports_no_heavy_library(python):
    heavy = "print(sorted({'torch', 'cupy', 'matplotlib', 'onnx'} & set(sys.modules)))"
    assert finish(python(f"{ONE_CALL}\n{heavy}")).strip() == "[]"
