"""Run the CPU benchmarks that the docs quote, store the records, and rewrite the docs' figures from them.

Run it on a quiet machine. A run is stored in references/cpu/ once it is complete, and only if all of
bnlab's results were right. Until then it is in build/cpu-bench/, where --resume finds it.
"""

import argparse
import math
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bnlab import BnlabError  # noqa: E402
from bnlab.bench import record as records  # noqa: E402
from bnlab.bench import runner  # noqa: E402
from bnlab.bench.cases import CNNS, BenchCase, grid  # noqa: E402
from bnlab.bench.report import Bench  # noqa: E402
from tools import emulator_speed, figures  # noqa: E402

THREADS = 2
SEED = 2030
UNFUSED = ["inference", "train", "backward"]
STARTUP_ROUNDS = 3
_TIME_TO_START, _TIME_FOR_STARTUP = 10, 75  # seconds; timing start-up cannot be stopped halfway

Plan = dict[str, tuple[str, list[BenchCase]]]


def plan() -> Plan:
    """Each record's allocator and cases. Only float32: the ONNX engines have no bfloat16."""
    whole = [case for case in grid(full=True, dtypes=["float32"]) if case.work not in CNNS]
    return {
        "cnns": ("default", grid(works=["cnns"]) + grid(works=["cnns"], seed=SEED)),
        "no-mmap": ("no-mmap", whole),
        "default": ("default", whole),
        "fresh-shapes": ("no-mmap", grid(full=True, seed=SEED, works=UNFUSED, dtypes=["float32"])),
    }


def store(record: records.Record, path: Path) -> bool:
    """Save a finished run where the pages read it. Says why not, and returns False, for any other."""
    if not Bench(record).ok:
        print(f"{Bench(record, cases=False)}\n{path.stem}: not stored, because bnlab failed.")
        return False
    if record["pending"]:
        print(f"{path.stem}: not stored, with {len(record['pending'])} cases left. Run again with --resume.")
        return False
    for row in record["rows"].values():
        for name, why in records.failures(row).items():  # a peer's error may quote this machine's paths
            row["results"][name]["failed"] = re.sub(r"(?<!\w)/[^\s'\"]+", "PATH", why)
    records.save(record, path)
    print(f"{path.stem}: stored; {len(records.disturbed(record))} cases were disturbed.")
    return True


def run(runs: Plan, settings: runner.Settings, root: Path, resume: bool, startup: bool = True) -> bool:
    """Time `runs` and `startup` within the time limit, and rewrite the pages. True if all was stored."""
    start, stored = time.monotonic(), {}
    drafts = {name: root / f"build/cpu-bench/{name}.json" for name in (*runs, *["startup"] * startup)}
    if not resume:
        for path in drafts.values():  # or a later --resume would mix this run with an earlier one
            path.unlink(missing_ok=True)

    def seconds_left() -> float:
        return settings.time_limit - (time.monotonic() - start)

    def finish(name: str, record: records.Record) -> None:
        print(f"{time.monotonic() - start:4.0f} s  ", end="")
        stored[name] = store(record, root / f"references/cpu/{name}.json")
        figures.write(root)
        sys.stdout.flush()

    def time_cases(name: str) -> records.Record:
        allocator, cases = runs[name]
        own = replace(settings, allocator=allocator, time_limit=seconds_left())
        return runner.run(cases, own, drafts[name], resume=True)

    for name in runs:
        if seconds_left() > _TIME_TO_START:
            finish(name, time_cases(name))

    if path := drafts.get("startup"):
        if path.exists() and "emulator" in (record := records.load(path)) and Bench(record).ok:
            finish("startup", record)
        elif seconds_left() > _TIME_FOR_STARTUP:
            record = runner.run_startup(replace(settings, rounds=min(settings.rounds, STARTUP_ROUNDS)), path)
            records.save(record := record | {"emulator": emulator_speed.measure()}, path)
            finish("startup", record)

    for name in filter(stored.get, runs):  # spare time goes to the cases that other processes disturbed
        record = records.load(drafts[name])
        if (again := records.disturbed(record)) and seconds_left() > 3 * _TIME_TO_START:
            records.save(
                record | {"rows": {k: r for k, r in record["rows"].items() if k not in again}}, drafts[name]
            )
            record["rows"] |= time_cases(name)["rows"]
            records.save(record, drafts[name])
            finish(name, record)

    if missing := [name for name in drafts if not stored.get(name)]:
        print(f"Not stored: {', '.join(missing)}. Their figures in the docs are unchanged.")
    return not missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm", action="store_true", help="only fill the compile caches; needs no quiet")
    parser.add_argument("--resume", action="store_true", help="keep what an earlier run has timed")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="stop after this many seconds")
    names = [*plan(), "startup"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="keep the other records")
    options = parser.parse_args()
    runs, startup = (
        {name: run for name, run in plan().items() if name in options.only},
        "startup" in options.only,
    )
    # jobs=1: the processes that compile ahead would only load what --warm has cached.
    settings = runner.Settings("cpu", THREADS, time_limit=options.time_limit, jobs=1)
    try:
        if options.warm:
            runner.warm(list(dict.fromkeys(case for _, cases in runs.values() for case in cases)), settings)
            if startup:
                emulator_speed.measure(numba=False)
        elif not run(runs, settings, ROOT, options.resume, startup):
            sys.exit(1)
    except BnlabError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
