"""The docs' figures are those of the stored records, and tools/cpu_bench.py keeps them so."""

import json
import re
import shutil
import socket

import pytest

from bnlab.bench import record, runner
from bnlab.bench.cases import BenchCase
from bnlab.bench.report import Bench
from bnlab.zoo.images import IMAGES
from tests.bench.records import made_up, row
from tools import cpu_bench, figures

BLOCKS = [
    found for page in figures.PAGES for found in figures.BLOCK.finditer((figures.ROOT / page).read_text())
]
STORED = sorted(figures.ROOT.glob("references/cpu/*.json"))


def test_every_block_is_on_a_page_once():
    assert sorted(found[2] for found in BLOCKS) == sorted(figures.WRITERS)


@pytest.mark.parametrize("found", BLOCKS, ids=lambda found: found[2])
def test_the_pages_agree_with_the_records(found):
    text = figures.block(found[2])
    assert found[0] == found[1] + text + found[3], "run python tools/figures.py"
    if figures.NOT_RECORDED in text:
        pytest.skip("there is no CPU record for this block yet: run make cpu-bench")


@pytest.mark.parametrize("path", STORED or [None], ids=lambda path: path and path.stem)
def test_a_stored_record_shows_its_cases_and_names_no_path_or_host(cli, path):
    if path is None:
        pytest.skip("there is no CPU record yet: run make cpu-bench")
    shown = cli("bench", "--show", path, "--markdown")
    assert shown.code == 0
    assert all(f"| {case} |" in shown.out for case in record.load(path)["rows"])
    assert not re.search(rf"(?<!\w)/\w+/|\"{re.escape(socket.gethostname())}\"", path.read_text())


@pytest.fixture
def root(tmp_path):
    for name in (*figures.PAGES, f"references/{figures.H100}.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(figures.ROOT / name, tmp_path / name)
    return tmp_path


@pytest.fixture
def timed(monkeypatch):
    """Stands in for the runner. Lists each case that it times; `timed.spoil(row)` may change the row."""

    class Timed(list):
        spoil = staticmethod(lambda row: None)

    def run(cases, settings, path, resume=False):
        found = record.load(path) if resume and path.exists() else made_up("cpu", {})
        found |= {"allocator": settings.allocator, "pending": []}
        for case in cases:
            if str(case) not in found["rows"]:
                log.append(str(case))
                slow = settings.allocator == "default"
                found["rows"][str(case)] = new = row(bnlab=1, torch=case.shape[0] * (1 + slow))
                new["results"]["torch"]["page_faults"] = 1000 * slow
                if case.work in IMAGES:
                    new |= row(bnlab=1, onnxruntime=case.shape[0] ** 2, openvino=16)
                log.spoil(new)
        record.save(found, path)
        return found

    log = Timed()
    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(runner.startup, "measure", lambda *_: [{"what": "import bnlab", "seconds": 0.25}])
    monkeypatch.setattr(cpu_bench.emulator_speed, "measure", lambda: {"a reduction": 0.002})
    return log


CASES = [*(BenchCase("train", (n, 4)) for n in (1, 2, 32)), BenchCase("cnn_step", (3, 3, 8, 8))]
RUNS = {name: (allocator, CASES) for name, (allocator, _) in cpu_bench.plan().items()}
RUNS["cnns"] = (
    "default",
    [BenchCase("resnet18", (n, 3, 224, 224)) for n in (1, 2, 8)] + [BenchCase("m5", (3, 1, 9000))],
)


def bench(root, resume=False):
    return cpu_bench.run(RUNS, runner.Settings("cpu", 2), root, resume)


def test_one_run_stores_the_records_and_writes_every_block(root, timed):
    assert bench(root)
    readme, page = ((root / name).read_text() for name in figures.PAGES)
    assert figures.NOT_RECORDED not in readme + page
    assert "| training forward | 4.0x (2.0x) | 8.0x (4.0x) | 1.00x | torch |" in readme
    assert "3.00x to 6.00x" in readme
    assert "| training forward | NumPy | 8.00 (4.00) | 4.00 (2.00) | 0 of 3 | 1.00 at 1x4 float32" in page
    assert "in 3 with the default allocator, and in 0 with mmap off" in page
    assert "| import bnlab | 0.25 |" in page
    assert "| a reduction | 2 |" in page
    timed.clear()
    assert bench(root, resume=True)
    assert timed == []


def test_the_cnns_alone_are_recorded_beside_the_other_records(root, timed):
    def spoil(row):
        row["results"]["bnlab"] |= {"peak_bytes": 2e8, "first_call": 1.5, "first_call_compiling": 9}
        row["results"]["onnxruntime"]["peak_bytes"] = 1e8

    timed.spoil = spoil
    assert cpu_bench.run({"cnns": RUNS["cnns"]}, runner.Settings("cpu", 2), root, False, startup=False)
    assert [path.name for path in root.glob("references/cpu/*")] == ["cnns.json"]
    readme, page = ((root / name).read_text() for name in figures.PAGES)
    assert "4.00x the speed of the faster of onnxruntime and openvino (worst 1.00x), and at 6.00x" in readme
    assert re.search(r"resnet18 \| 8x3x224x224 \| 1,?000 \| 64,?000 \| 16,?000 \| 16.00 \| 200 \| 100 ", page)
    for line in (
        "| CNNs | 4.00, worst 1.00 | mean 1.3, each 0.9 | yes |",
        "| 0.50, worst 0.50 | each 1 | no |",
        "compiling | 9.00 s | 15 s | yes |",
        "cache | 1.50 s | 1 s | no |",
    ):
        assert line in page
    shown = " ".join(str(Bench(record.load(root / "references/cpu/cnns.json"))).split())
    assert all(words in shown for words in ("In a fresh process", "from the disk cache", "untuned"))


def test_a_wrong_result_is_not_stored(root, timed):
    timed.spoil = lambda row: row["results"].update(bnlab={"failed": "wrong result"})
    assert not bench(root)
    assert [path.name for path in root.glob("references/cpu/*")] == ["startup.json"]


def test_an_unfinished_run_is_not_stored(tmp_path):
    assert not cpu_bench.store(made_up("cpu", {}) | {"pending": [str(CASES[0])]}, tmp_path / "a.json")
    assert list(tmp_path.iterdir()) == []


def test_disturbed_cases_are_timed_again_and_the_page_admits_what_went_wrong(root, timed):
    def spoil(row):
        row["busy_cores"] = 1
        row["results"]["openvino"] = {"failed": "can't open /home/me/a.so"}

    timed.spoil = spoil
    assert bench(root)
    assert len(timed) == 2 * len(RUNS) * len(CASES)
    page = (root / "docs/performance.md").read_text()
    assert "during 8 of these timings" in page
    assert "openvino failed in 8 cases" in page
    assert "/home" not in json.dumps(record.load(root / "references/cpu/default.json"))
