import json
from pathlib import Path

import pytest

from bnlab.course import EXERCISES

# exercise, a piece of its solution, the slip that replaces it, and what the check must say
SLIPS = [
    ("centre", "- mean", "+ mean", "added, not subtracted"),
    ("centre", "- mean;", "- mean", "kernel.cu:"),
    ("guard", "if (i < n) ", "", "Out-of-bounds"),
    ("guard", "i < n", "i < n - 1", r"1 of the 21 elements of y are never written, from y[20]"),
    ("channels", "i / HW % C", "i % C", "when channels come last"),
    ("channels", "var[c] + eps)", "var[c])", "eps is missing"),
    ("columns", "n = threadIdx.y, c = threadIdx.x", "n = threadIdx.x, c = threadIdx.y", "not coalesced"),
    (
        "stride",
        "j = threadIdx.x; j < size; j += blockDim.x",
        "j = threadIdx.x * 4; j < min(size, threadIdx.x * 4 + 4); j++",
        "not coalesced",
    ),
    ("vectors", "i + 4 <= n", "false", "as one float4"),
    ("vectors", "i + 4 <= n", "i < n", "x[24:28]"),
    ("fuse", "s + residual[i], 0.0f)", "s, 0.0f) + residual[i]", "ReLU comes after"),
    ("stage", "__syncthreads();", "", "barrier is missing"),
    ("stage", "factor[t % C]", "rsqrtf(var[t % C] + eps)", "var is read more than once"),
    ("tree", "half > 0", "half > 1", "last round is missing"),
    (
        "tree",
        "if (t < half) part[t] += part[t + half];",
        "if (!t) for (int k = 0; k < half; k++) part[k] += part[k + half];",
        "one thread does all",
    ),
    ("shuffle", "k = 16", "k = 8", "start at k = 16"),
    ("welford", "m2 / N", "m2 / (N - 1)", "unbiased"),
    ("merge", " + delta * delta * na * nb / n", "", "distance between the two means"),
    (
        "split",
        "if (threadIdx.x == 0) atomicAdd(total, sum);",
        "if (!threadIdx.x) *total += sum;",
        "Blocks run in any order",
    ),
    ("running", "var[c] * count / (count - 1)", "var[c] * (count / (count - 1))", "still biased"),
]


def test_there_are_at_least_twelve():
    assert len(EXERCISES) >= 12


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_passes_and_stub_fails(name):
    exercise = EXERCISES[name]
    solved = exercise.check(exercise.solution)
    assert solved.ok, solved.message
    assert "Your code: about" in exercise.stub
    assert "Not solved yet" in str(exercise.check(exercise.stub))
    really_run = exercise.check(exercise.stub + ";")
    assert not really_run.ok
    assert really_run.accesses is not None


@pytest.mark.parametrize(("name", "right", "wrong", "message"), SLIPS)
def test_the_check_names_the_mistake(name, right, wrong, message):
    exercise = EXERCISES[name]
    head, found, tail = exercise.solution.rpartition(right)
    assert found
    attempt = exercise.check(head + wrong + tail)
    assert not attempt.ok
    assert message in attempt.message


def test_cancellation_is_named():
    exercise = EXERCISES["welford"]
    body = """float a = 0, b = 0;
    for (int n = 0; n < N; n++) { float v = x[n * C + c]; a += v; b += v * v; }
    var[c] = b / N - a / N * (a / N); //"""
    assert "cancels" in exercise.check(exercise.stub.replace("// Your", body)).message


def test_pictures_show_the_attempt_or_else_the_aim():
    pytest.importorskip("matplotlib")
    exercise = EXERCISES["tree"]
    assert exercise.check(exercise.solution).plot().get_suptitle() == "Your accesses"
    assert exercise.check("nonsense").plot().get_suptitle() == "The accesses to aim for"


def test_the_notebooks_hold_every_stub():
    notebooks = (Path(__file__).parents[2] / "notebooks").glob("*.ipynb")
    text = "".join(
        "".join(cell["source"]) for path in notebooks for cell in json.loads(path.read_bytes())["cells"]
    )
    assert [name for name, exercise in EXERCISES.items() if exercise.stub not in text] == []
