import platform

import pytest

from bnlab import BnlabError
from bnlab.bench import allocator, record
from bnlab.bench.report import Bench
from tests.bench.records import made_up


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt's settings are glibc's")
def test_with_mmap_off_a_peers_large_result_costs_no_page_faults(cli, tmp_path):
    faults = {}
    for name in allocator.ALLOCATORS:  # 34 MB: glibc maps every block of more than 32 MiB
        case = ["--work", "inference", "--shape", "33,64,4096", "--layout", "nchw", "--peer", "torch"]
        done = cli("bench", *case, "--threads", 1, "--allocator", name, "--output", tmp_path / name)
        assert allocator.ALLOCATORS[name] in " ".join(done.out.split())
        found = record.load(tmp_path / name)
        assert found["allocator"] == name
        (row,) = found["rows"].values()
        faults[name] = row["results"]["torch"]["page_faults"]
    assert faults["no-mmap"] < 8 < 16 <= faults["default"]  # 16 if the kernel hands out huge pages


def test_another_c_library_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    allocator.check("default")
    with pytest.raises(BnlabError, match="glibc"):
        allocator.check("no-mmap")


def test_a_record_that_names_no_allocator_had_the_default(tmp_path):
    old = made_up("cpu", {})
    assert "the default allocator" in " ".join(str(Bench(old)).split())
    assert record.begin(tmp_path / "a.json", old, True, {"allocator": "default"}, "cpu", 2) is old
    with pytest.raises(BnlabError, match="changed since: allocator"):
        record.begin(tmp_path / "a.json", old, True, {"allocator": "no-mmap"}, "cpu", 2)
