"""Every command's writes keep a file's mode and follow links, and progress bars keep out of logs."""

import io
import os
import sys

import onnx
import pytest

import bnlab
from bnlab.bench import record
from bnlab.errors import InputError
from bnlab.graph.writing import write_files
from bnlab.show.progress import progress_bar
from bnlab.verify.suite.fixtures import fixture_names, write_fixtures
from tests.graph.builders import Net
from tests.verify import plain


def fold(folder, cli):
    onnx.save(Net((1, 2)).bn(2).model(), folder / "m.onnx")
    assert cli("fold", folder / "m.onnx").code == 0
    return folder / "m.folded.onnx"


def fixtures(folder, cli):
    return write_fixtures(folder, format="npz", case=fixture_names()[0], overwrite=True)[0]


def bench(folder, cli):
    path = folder / "bench.json"
    record.save(record.begin(path, {"rows": {}} if path.exists() else None, False, {}, "cpu", 1), path)
    return path


@pytest.mark.parametrize("writer", [fold, fixtures, bench])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_write_keeps_the_mode_and_the_link(writer, mode, tmp_path, cli):
    path, real = writer(tmp_path, cli), tmp_path / "real"
    real.write_text("old")
    real.chmod(mode)
    path.unlink()
    path.symlink_to(real)
    writer(tmp_path, cli)
    assert (path.is_symlink(), real.stat().st_mode & 0o777) == (True, mode)
    assert real.read_bytes() != b"old"
    assert all(old.stat().st_mode & 0o777 == mode for old in tmp_path.glob("*.old"))


def test_hard_links_dangling_links_and_new_files(tmp_path):
    first, second, link, plain = (tmp_path / name for name in "abcd")
    first.write_text("old")
    second.hardlink_to(first)
    os.utime(first, (0, 0))
    link.symlink_to("target")
    plain.touch()
    write_files({first: b"new", link: b"through"})
    assert (second.read_bytes(), (tmp_path / "target").read_bytes()) == (b"new", b"through")
    assert link.stat().st_mode == plain.stat().st_mode
    assert first.stat().st_mtime > 0
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept(tmp_path):
    (path := tmp_path / "a").touch()
    os.chown(path, 1234, 5678)
    write_files({path: b"new"})
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("bad", ["folder", "loop", "missing/file"])
def test_one_bad_path_writes_nothing(bad, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    (good := tmp_path / "good").write_text("old")
    with pytest.raises(InputError, match=f"Can't write .*{bad}"):
        write_files({good: b"new", tmp_path / bad: b"new"})
    assert (good.read_text(), len(list(tmp_path.iterdir()))) == ("old", 3)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("stream", "shows"), [(io.StringIO, False), (Terminal, True), (Notebook, True)])
def test_a_bar_shows_only_where_it_can_be_redrawn(stream, shows, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    assert list(progress_bar(range(3), show=False)) == [0, 1, 2]
    assert not sys.stderr.getvalue()
    bnlab.check(plain.inference, budget=128, ranks=(2,))
    assert ("%|" in sys.stderr.getvalue()) == shows
