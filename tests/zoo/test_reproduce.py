import json

import numpy as np
import pytest

import bnlab
from bnlab.reproduce import RUNNERS, reproduce
from bnlab.reproduce.results import judge
from bnlab.zoo import CASES


def test_every_published_case_is_reproduced():
    assert list(RUNNERS) == list(CASES)


@pytest.mark.parametrize("name", ["sofie", "marabou"])
def test_the_models_match_within_a_millionth(name, backend):
    (outcome,) = reproduce(name, backend).cases
    (row,) = outcome.rows
    assert (row.backend, row.ok) == (backend, True)
    assert abs(row.ours - row.published) <= 1e-6 * CASES[outcome.case].published["y"].max()


def test_daphne_in_both_precisions_and_layouts(backend):
    report = reproduce("daphne", backend)
    assert report.ok, report
    forward, backward = report.cases
    assert len({row.variant for row in forward.rows}) == 4
    dx = {row.variant: row for row in backward.rows if row.output == "dx"}
    for layout in ("NCHW", "matrix"):
        assert abs(dx[f"float64 {layout}, as upstream"].ours) == pytest.approx(1.0582e-5, rel=1e-4)
        exact = dx[f"float64 {layout}, float64 invVar"]
        assert exact.ours == pytest.approx(exact.published, rel=1e-4)


@pytest.mark.parametrize("ours", [[1, np.nan], [np.nan, 2], [1, np.inf], [1, 2.1], [[1, 2]], [1]])
def test_nan_a_wrong_value_and_a_wrong_shape_never_pass(ours):
    assert judge("", "cpu", "y", [1, 2], [1, 2], 1e-3).ok
    assert not judge("", "cpu", "y", ours, [1, 2], 1e-3).ok


def test_a_dropped_epsilon_fails_the_command(cli, monkeypatch):
    def without_eps(x):
        return bnlab.reference.batch_norm(*CASES["sofie_batchnorm2d"].arguments.values(), eps=0)

    monkeypatch.setattr("bnlab.reproduce.models.compile", lambda *args, **options: without_eps)
    result = cli("reproduce", "sofie", "--backend", "cpu")
    assert result.code == 1
    assert "FAIL" in result.out


def test_the_command_names_what_ran_and_what_did_not(cli):
    result = cli("reproduce", "marabou", "--json")
    report = json.loads(result.out)
    assert (result.code, report["ok"]) == (0, True)
    assert sorted([*report["backends"], *report["unavailable"]]) == ["cpu", "cuda", "emulator"]
    assert [row["backend"] for row in report["cases"][0]["rows"]] == report["backends"]


def test_without_pytorch_the_shipped_file_is_used(monkeypatch):
    monkeypatch.setattr("bnlab.reproduce.models.find_spec", lambda name: None)
    report = reproduce("sofie", "cpu")
    assert report.ok
    assert "PyTorch is not installed" in str(report)


@pytest.mark.parametrize("arguments", [["keras"], ["--backend", "tpu"]])
def test_an_unknown_case_or_back_end_is_bad_input(cli, arguments):
    result = cli("reproduce", *arguments)
    assert result.code == 2
    assert arguments[-1] in result.err
