import json

import pytest

from bnlab.bench import record, runner
from bnlab.bench.cases import BenchCase, grid
from tests.bench.records import row

CASES = [BenchCase("train", (n, 2)) for n in range(2, 6)]


def test_run_then_resume(cli, tmp_path):
    path = tmp_path / "new folder" / "a.json"
    common = [
        "bench",
        "--shape",
        "6,3,2",
        "--layout",
        "nchw",
        "--peer",
        "torch",
        "--threads",
        1,
        "--output",
        path,
    ]
    done = cli(*common, "--work", "inference", "--rounds", 2)
    assert done.code == 0, done
    first = record.load(path)
    assert first["copy_bandwidth"] > 0
    assert {"torch", "numpy", "bnlab"} <= set(first["versions"])
    resumed = json.loads(cli(*common, "--work", "inference,backward", "--resume", "--json").out)
    assert list(resumed["rows"]) == ["inference 6x3x2 float32 nchw", "backward 6x3x2 float32 nchw"]
    assert first["rows"].items() <= resumed["rows"].items()


@pytest.fixture
def scripted(monkeypatch):
    """Workers that time nothing, and die when `dies(case, contender)` says so."""

    class Worker:
        dies = staticmethod(lambda case, name: False)

        def __init__(self, *_):
            self.job = None

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def send(self, **job):
            self.job = job

        def last_words(self):
            return "status -11"

        def events(self):
            if self.job is None:
                yield {"machine": {"hardware": {}, "versions": {}}}
            for text, names in self.job["cases"]:
                for name in ("bnlab", *names):
                    yield {"starting": name}
                    if self.dies(text, name):
                        return
                yield {
                    "case": text,
                    "row": {"results": row(**dict.fromkeys(["bnlab", *names], 1))["results"]},
                }

    monkeypatch.setattr(runner, "Worker", Worker)
    return Worker


def run(path, resume=False, **options):
    runner.run(CASES, runner.Settings("cpu", 1, ["torch", "onnxruntime"], **options), path, resume)
    return record.load(path)


def test_a_crashing_peer_loses_only_its_own_results(scripted, tmp_path):
    scripted.dies = staticmethod(lambda case, name: name == "torch")
    rows = list(run(tmp_path / "a.json")["rows"].values())
    assert ["status -11" in record.failures(r)["torch"] for r in rows] == [True, True, False, False]
    assert all("call" in r["results"]["onnxruntime"] and record.is_right(r) for r in rows)


def test_our_own_crash_fails_that_case_and_a_resume_retries_it(scripted, tmp_path):
    scripted.dies = staticmethod(lambda case, name: case == str(CASES[1]))
    assert [record.is_right(r) for r in run(tmp_path / "a.json")["rows"].values()] == [
        True,
        False,
        True,
        True,
    ]
    scripted.dies = staticmethod(lambda case, name: case != str(CASES[1]))
    assert all(map(record.is_right, run(tmp_path / "a.json", resume=True)["rows"].values()))


def test_it_gives_up_when_every_case_crashes(scripted, tmp_path):
    scripted.dies = staticmethod(lambda case, name: True)
    assert run(tmp_path / "a.json")["pending"] == [str(CASES[3])]


def test_the_time_limit_keeps_what_is_done_and_a_new_run_keeps_the_old_file(scripted, tmp_path):
    scripted.dies = staticmethod(lambda case, name: case == str(CASES[2]))
    stopped = run(tmp_path / "a.json", time_limit=0)
    assert (list(stopped["rows"]), stopped["pending"]) == ([*map(str, CASES[:2])], [*map(str, CASES[2:])])
    run(tmp_path / "a.json")
    assert record.load(tmp_path / "a.json.old") == stopped


def test_compiling_is_shared_out_evenly():
    pending = [str(case) for case in grid("cuda", full=True)]
    shares = runner._shares(pending, runner.Settings("cuda", 1, jobs=16), ["torch"])
    assert sorted(text for share in shares for text in share) == sorted(pending)
    assert max(map(len, shares)) <= 1.3 * len(pending) / 16
