"""What a whole network needs of the cpu back end: a build in parts, and scratch memory that is kept."""

import ctypes
import io
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnlab
from bnlab.codegen.program import CPU_THREADS, Buffer, Function, Launch, Program, Step, Strategy
from bnlab.dtypes import FLOAT32
from bnlab.errors import CompileError
from bnlab.runtime import backends, cxx, memory
from bnlab.runtime.arrays.prepared import prepare
from bnlab.runtime.cpu import threads
from tests.compile.graphs import Builder, exact, mlp


def test_a_program_in_parts_gives_the_same_results(monkeypatch, rng):
    g = Builder()
    x = g.input(["batch", 2])
    for width in range(2, 14):
        x = g("Softmax", g.linear(x, width, width + 1))
    proto, x = g.model(x), rng.standard_normal((5, 2), np.float32)
    built, build = [], cxx.build_library
    monkeypatch.setattr(
        cxx, "build_library", lambda *args, **named: built.append(args[0]) or build(*args, **named)
    )
    results = bnlab.compile(proto, backend="cpu")(x), bnlab.compile(mlp(2, 3, 4), backend="cpu")(x)
    np.testing.assert_allclose(results[0], exact(proto, x)[0], rtol=1e-5)
    assert [len(units) > 1 for units in built if isinstance(units, list)] == [True, False]


def test_the_first_error_of_a_part_ends_the_build(tmp_path, monkeypatch):
    monkeypatch.setenv("BNLAB_CACHE_DIR", str(tmp_path))
    compiled, run = [], cxx._run
    monkeypatch.setattr(cxx, "_run", lambda *args: compiled.append(args) or run(*args))
    with pytest.raises(CompileError, match="undeclared_name"):
        cxx.build_library(["int broken = undeclared_name;", *(f"int a{i};" for i in range(30))], jobs=2)
    assert len(compiled) < 30
    assert list(tmp_path.iterdir()) == []


def test_only_a_slow_build_shows_progress(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def shown(number, quick):
        monkeypatch.setattr(cxx, "_QUICK_SECONDS", quick)
        monkeypatch.setattr(sys, "stderr", Terminal())
        units = [f"int part() {{ return {number}; }}", 'int part(); extern "C" int f() { return part(); }']
        assert ctypes.CDLL(str(cxx.build_library(units, jobs=2))).f() == number
        return sys.stderr.getvalue()

    monkeypatch.setenv("BNLAB_CACHE_DIR", str(tmp_path))
    assert "compiling" in shown(1, quick=0)
    assert shown(1, quick=0) == ""  # from the cache
    assert shown(2, quick=600) == ""


def test_a_grid_follows_the_thread_count_of_each_call():
    text = "static void count(float* y, long long task, long long tasks) { if (!task) *y = tasks; }"
    y = Buffer("y", FLOAT32, 1, "output")
    launch = Launch(Function("count", text), (y,), (3 * CPU_THREADS,))
    program = Program("cpp", (), (y,), (Step("count", (Strategy("all", "", (launch,)),)),))
    call, before = prepare(program, backends.resolve("cpu"), [], [(1,)], {}), bnlab.get_num_threads()
    try:
        for count in (1, 5):
            bnlab.set_num_threads(count)
            assert call() == 3 * count
    finally:
        bnlab.set_num_threads(before)


def wide_middle():
    """64 KiB of scratch memory for each row of a tiny input."""
    g = Builder()
    wide = g("Mul", g.input(["batch", 1]), g.random(1 << 14))
    return g.model(g("ReduceMean", wide, axes=[1]))


@pytest.fixture(scope="module")
def model():
    return bnlab.compile(wide_middle(), backend="cpu", plain=True)


def arena_sizes():
    slots = (ctypes.POINTER(ctypes.c_longlong) * 16).in_dll(threads._pool(), "idle_arenas")
    return [slot[0] for slot in slots if slot]


def page_faults(call):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_one_arena_serves_every_size_until_it_is_released(model):
    memory.release()
    inputs = [np.ones((rows, 1), np.float32) for rows in (8, 40, 24, 32)]
    for x in inputs:
        model(x)
    assert [size >> 16 for size in arena_sizes()] == [40]
    memory.release()
    assert arena_sizes() == []


def test_a_later_call_takes_no_page_faults(model):
    x = np.ones((1024, 1), np.float32)  # 64 MiB, which malloc would map afresh: 32 huge pages, or more
    model(x)
    assert min(page_faults(lambda: model(x)) for _ in range(2)) < 16
    memory.release()


def test_threads_never_share_an_arena(model, rng):
    inputs = [rng.standard_normal((rows, 1), np.float32) for rows in range(1, 25)]
    expected = [model(x).tobytes() for x in inputs]
    with ThreadPoolExecutor(24) as pool:  # more than there are slots
        assert [y.tobytes() for y in pool.map(model, inputs * 10)] == expected * 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_of_fork_uses_its_own_copy(model):
    x = np.ones((4, 1), np.float32)
    expected = model(x)
    if not (child := os.fork()):
        try:
            os._exit(not np.array_equal(model(2 * x), 2 * expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(model(x), expected)


def test_a_standalone_session_keeps_its_arena_and_frees_it(tmp_path):
    bnlab.generate(wide_middle(), tmp_path, target="cpp", plain=True, weights="file")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdlib>
        static int made, alive;
        #define __builtin_malloc(bytes) (++made, ++alive, std::malloc(bytes))
        #define __builtin_free(block) (alive -= (block) != nullptr, std::free(block))
        #include "model.hpp"
        int main() {
          {
            const bnlab_model::Session first;
            const std::vector<float> x(4, 1), y = first.infer(x);
            if (first.infer(x) != y || first.infer(2, x.data())[0] != y[0] || made != 1) return 1;
            auto copy = first;
            if (copy.infer(x) != y || made != 1) return 2;
            copy.infer(std::vector<float>(9));
            if (made != 2 || alive != 1) return 3;
          }
          return alive ? 4 : 0;
        }
    """)
    subprocess.run([*cxx.compiler(), "-std=c++17", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], cwd=tmp_path).returncode == 0
