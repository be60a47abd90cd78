import json
import shutil

import pytest

from bnlab import BnlabError
from bnlab.bench import cards, record, targets
from bnlab.bench.report import Bench
from bnlab.codegen import render
from bnlab.show.markdown import markdown
from tests.bench.records import made_up, row

CPU = {
    "inference 8x4 float32 nchw": row(bnlab=1, bnlab_out=0.5, torch=20, onnxruntime=8, copy=0.1),
    "inference 4000x4000 float32 nchw": row(bnlab=2, torch=1, copy=3, copy_memcpy=1.9),
    "backward 8x4 float32 nchw": row(bnlab=1, torch=2.5),
    "nn 8x4 float32 nchw": row(bnlab=2, torch=5, copy=1),
}
GPU = {
    "train 1000x1000 float32 nchw": row("split", bnlab=0.0125, torch=0.05, cudnn=0.03, cudnn_persistent=0.01),
    "backward 1000x1000 float32 nchw": row("resident", bnlab=0.015, torch=0.06, cudnn=0.012),
    "train 10x10 float32 nchw": row("split", bnlab=1, torch=1),
}


def scored(backend, rows):
    return {(s.title, s.contender): s for s in targets.scores(made_up(backend, rows))}


def test_cpu_scores_are_against_the_fastest_peer_and_one_loss_misses():
    scores = scored("cpu", CPU)
    inference = scores["inference", "bnlab"]
    assert (inference.mean, inference.worst, inference.met) == (pytest.approx(2), 0.5, False)
    assert inference.worst_case == "inference 4000x4000 float32 nchw"
    assert (scores["inference", "bnlab-out"].worst, scores["inference", "bnlab-out"].met) == (16, None)
    copy = scores["inference from 64 MB, vs a copy", "bnlab"]
    assert (copy.worst, copy.cases, copy.met) == (0.95, 1, True)
    assert scores["backward", "bnlab"].met
    floor = scores["bnlab.nn, vs a layer that only copies", "bnlab"]
    assert (scores["bnlab.nn, vs eager", "bnlab"].worst, floor.worst, floor.met) == (2.5, 0.5, None)
    assert scores["training forward", "bnlab"].met is None


def test_the_median_is_beside_the_mean():
    rows = {f"train {n}x4 float32 nchw": row(bnlab=2, torch=n) for n in (1, 4, 128)}
    score = scored("cpu", rows)["training forward", "bnlab"]
    assert (score.mean, score.median, score.losses) == (pytest.approx(4), 2, 1)
    assert "| 4 | 2 | 0.5 |" in markdown(Bench(made_up("cpu", rows)).document())


def test_gpu_scores_count_the_strategys_traffic_and_add_the_passes():
    scores = scored("cuda", GPU)
    train, backward = (scores[f"{work} past L2, share of copy", "bnlab"] for work in ("train", "backward"))
    assert (train.worst, train.cases, train.met) == (pytest.approx(0.96), 1, True)
    assert (backward.worst, backward.met) == (pytest.approx(0.8), False)
    assert scores["train+backward kernel, vs torch", "bnlab"].mean == pytest.approx(4)
    assert scores["train+backward kernel, vs cudnn", "bnlab"].mean == pytest.approx(0.8)


@pytest.mark.parametrize(("backend", "rows"), [("cpu", CPU), ("cuda", GPU), ("cpu", {})])
def test_a_saved_record_as_text_markdown_json_and_a_picture(cli, tmp_path, backend, rows):
    record.save(made_up(backend, rows), path := tmp_path / "a.json")
    text = cli("bench", "--show", path, "--plot", tmp_path / "a.png")
    assert text.code == 0
    assert all(case in text.out for case in rows)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert all(f"| {case} |" in cli("bench", "--show", path, "--markdown").out for case in rows)
    assert json.loads(cli("bench", "--show", path, "--json").out)["rows"] == rows


@pytest.mark.parametrize(("who", "ok"), [("torch", True), ("bnlab-out", False)])
def test_only_our_own_wrong_result_fails(who, ok):
    rows = {"train 8x4 float32 nchw": row(bnlab=1)}
    rows["train 8x4 float32 nchw"]["results"][who] = {"failed": "wrong result"}
    report = Bench(made_up("cpu", rows))
    assert report.ok == ok
    assert f"{who} failed on train 8x4" in str(report)


def test_a_cards_record_is_labelled_and_knows_when_it_is_stale(tmp_path):
    assert "Nothing has been recorded" in str(cards.recorded(folder=tmp_path))
    check = {
        **record.stamp("cuda"),
        "templates": "old",
        "versions": {},
        "parts": {"tests": {"ok": False, "summary": "1 failed"}},
    }
    record.update_card(tmp_path, "Test Card/1", check=check)
    path = record.update_card(tmp_path, "Test Card/1", bench=made_up("cuda", GPU))
    assert path == tmp_path / "test-card-1.json"
    assert record.load_bench(path)["rows"] == GPU
    old, fresh = (str(cards.recorded(section, folder=tmp_path)) for section in ("check", "bench"))
    assert all(words in old for words in ("Recorded on Test Card/1", "Not run here", "changed since", "FAIL"))
    assert "today's kernel templates" in fresh


@pytest.mark.parametrize(
    ("template", "stale"),
    [("pairs.h", ["cpu"]), ("batchnorm/finish.cu", ["cuda"]), ("training.h", ["cpu", "cuda"])],
)
def test_a_template_outdates_only_the_records_that_used_it(template, stale, tmp_path, monkeypatch):
    folder = shutil.copytree(render.TEMPLATES, tmp_path / "codegen/templates")
    monkeypatch.setattr(record.bnlab, "__file__", str(tmp_path / "__init__.py"))
    before = {backend: record.templates_hash(backend) for backend in ("cpu", "cuda")}
    (folder / template).write_text("changed")
    assert [backend for backend in before if record.templates_hash(backend) != before[backend]] == stale


def test_the_shipped_records_display():
    assert "ecorded" in cards.recorded()._repr_html_()


def test_a_record_from_other_kernels_is_not_resumed(tmp_path):
    old = made_up("cpu", CPU) | {"templates": "other"}
    with pytest.raises(BnlabError, match="changed since: templates"):
        record.begin(tmp_path / "a.json", old, True, {"versions": old["versions"]}, "cpu", 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend", "emulator"], "says nothing of a GPU"),
        (["--work", "conv"], "Unknown work"),
        (["--peer", "cudnn"], "Unknown peer for cpu"),
        (["--allocator", "jemalloc"], "Unknown allocator"),
        (["--allocator", "no-mmap", "--startup"], "not to cuda or --startup"),
        (["--plot", "a.doc"], ".png"),
        (["--record", "."], "--backend cuda"),
        (["--show", "missing.json"], "missing.json"),
        (["--output", "mine.json"], "left alone"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "mine.json").write_text("[1]")
    done = cli("bench", *arguments)
    assert (done.code, mine.read_text()) == (2, "[1]")
    assert words in done.err


@pytest.mark.parametrize(("cores", "warned"), [(0.1, False), (0.8, True)])
def test_a_busy_machine_is_reported(cores, warned):
    rows = {"train 8x4 float32 nchw": row(bnlab=1) | {"busy_cores": cores}}
    assert ("Other work took cores" in str(Bench(made_up("cpu", rows)))) == warned
