"""Run everything that needs a GPU, and record the result for this card.

python tools/gpu_check.py [PART ...] [--resume] [--time-limit SECONDS] [--logs DIR] [--record DIR]

The parts share the GPU and run at once. None of them is a timing.
Exit status: 0 if all that could run passed, 1 for a failure, 3 if time ran out with none.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = str(ROOT), str(ROOT / "tools")

from gpu_plugin import FAILED, PASSED, SKIPPED, UNFINISHED  # noqa: E402

from bnlab import BnlabError  # noqa: E402
from bnlab.bench import record  # noqa: E402
from bnlab.bench.machine import describe_machine  # noqa: E402
from bnlab.bench.process import child_environment  # noqa: E402
from bnlab.dtypes import FLOATS  # noqa: E402
from bnlab.runtime import backends  # noqa: E402
from bnlab.runtime.cpu.threads import usable_cores  # noqa: E402

SANITIZER = "compute-sanitizer"
NEEDS = {"memcheck": SANITIZER, "racecheck": SANITIZER, "standalone": "nvcc", "programs": "nvcc"}
EXTRA = ("other-tests",)  # only when named
ROOM_FOR_HUGE = 60e9  # with less GPU memory, "huge" waits until the rest is done
ROOM_PER_CORE = 2e9  # of GPU memory: each process has a context and a pool
SAVE_EVERY = 10  # seconds
SOURCES = ("bnlab", "tests", "tools/gpu_*.py", "notebooks/*.ipynb")
CNN_TESTS = (
    "tests/compile/test_cnns_on_gpu.py",
    "tests/compile/test_windows.py",
    "tests/compile/test_plain.py",
)
PROGRAM_TESTS = ("tests/kernel/test_programs_on_gpu.py", "tests/kernel/test_programs.py")
PYTEST = [sys.executable, "-m", "pytest", "-p", "gpu_plugin", "-p", "no:cacheprovider", "-q", "--tb=short"]
Plan = dict[str, dict[str, list[str]]]
Outcomes = dict[str, str]


def plan(cores: int) -> Plan:
    """part: {job: command}, in the order of starting: the newest code and the longest jobs first."""
    parts = [sys.executable, str(ROOT / "tools/gpu_parts.py")]
    reproduce = [sys.executable, "-m", "bnlab", "reproduce", "--backend", "cuda"]
    sanitizer = [SANITIZER, "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]

    def tests(share: float, *arguments: str, marks: str = "gpu and not huge") -> list[str]:
        # Compiling takes most of a test's time, so the workers are what compiles in parallel.
        # They get tests one by one, which keeps the order.
        spread = ["-n", str(max(1, int(cores * share))), "--dist=load", "--maxschedchunk=1"]
        return [*PYTEST, *spread, "--durations=8", "--slow", "-m", marks, *arguments]

    def watched(tool: str) -> dict[str, list[str]]:
        return {job: [*sanitizer, tool, *parts, job] for job in ("windows", "kernels")}

    return {
        "cnns": {"cnns": tests(1 / 4, *CNN_TESTS)},
        "programs": {"programs": tests(1 / 8, *PROGRAM_TESTS)},
        "tests": {"tests": tests(3 / 4, *(f"--ignore={path}" for path in CNN_TESTS + PROGRAM_TESTS))},
        "other-tests": {"other-tests": tests(1 / 2, marks="not gpu and not huge")},
        "memcheck": watched("memcheck"),
        "racecheck": watched("racecheck"),
        "huge": {"huge": [*PYTEST, "--huge", "-m", "gpu and huge"]},
        "check": {
            f"{dtype.name} {mode}": [*parts, "check", dtype.name, mode]
            for mode in ("train", "backward", "backward_eval", "inference")
            for dtype in FLOATS
        },
        "notebooks": {
            path.stem: [*parts, "notebook", str(path)]
            for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
        },
        "cudnn": {"cudnn": [*reproduce, "paddle", "--json"]},
        "published": {"published": [*reproduce, "sofie", "marabou", "daphne"]},
        "standalone": {"standalone": [*parts, "standalone"]},
    }


@dataclass
class Job:
    part: str
    name: str
    command: list[str]
    earlier: Outcomes  # of its part
    folder: Path
    alone: bool = False
    process: subprocess.Popen | None = None
    status: int | None = None  # only if it ended by itself
    started: float = 0
    seconds: float = 0

    def start(self) -> None:
        (self.folder / "earlier.json").write_text(json.dumps(self.earlier))
        environment = child_environment(OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1", ORT_DISABLE_TELEMETRY="1")
        environment["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tools'}"
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            self.started = time.monotonic()
            self.process = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=environment | {"BNLAB_PROGRESS": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                process_group=0,
            )

    def has_ended(self) -> bool:
        self.status, self.seconds = self.process.poll(), time.monotonic() - self.started
        return self.status is not None

    def kill(self) -> None:
        """With its children, such as pytest's workers."""
        if not self.has_ended():
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def read(self, name: str) -> str:
        return path.read_text(errors="replace") if (path := self.folder / name).exists() else ""

    def outcomes(self) -> Outcomes:
        """Its own, or its tests'."""
        lines = self.read("outcomes.jsonl").split("\n")[:-1]  # the last may be half written
        if tests := dict(map(json.loads, lines)):
            # pytest can fail with no failed test, as when it can't import a file.
            if self.status and FAILED not in tests.values():
                return tests | {self.name: FAILED}
            if self.status is None and UNFINISHED not in tests.values():
                return tests | {self.name: UNFINISHED}
            return tests
        if self.status == 5 and PASSED in self.earlier.values() and "pytest" in self.command:
            return {}  # no test was left to run
        if self.status == 0 and (found := self.cudnn_findings()) and found["not_run"]:
            return {self.name: f"{SKIPPED}: cuDNN is not installed; the launch models passed"}
        return {self.name: {None: UNFINISHED, 0: PASSED}.get(self.status, FAILED)}

    def cudnn_findings(self) -> dict | None:
        with suppress(ValueError):
            return (
                json.loads(self.read("out"))["cases"][0]["details"]["cudnn"] if self.part == "cudnn" else None
            )
        return None

    def last_words(self) -> str:
        if found := self.cudnn_findings():
            return f"cuDNN {found['version']}: {found['status']} at 1025"
        return ("no output\n" + self.read("out")).strip().splitlines()[-1].strip("= ")[:200]


def run(jobs: list[Job], lanes: int, deadline: float) -> Iterator[Job | None]:
    """Starts the jobs in order. Yields each as it ends or is stopped, and None now and then."""
    waiting, running, saved = list(jobs), [], time.monotonic()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < (1 if waiting[0].alone else lanes):
                waiting[0].start()
                running.append(waiting.pop(0))
            time.sleep(0.02)
            for job in [job for job in running if job.has_ended()]:
                running.remove(job)
                yield job
            if time.monotonic() > saved + SAVE_EVERY:
                saved = time.monotonic()
                yield None
    except KeyboardInterrupt:  # it doesn't reach their process groups
        pass
    finally:
        for job in running:
            job.kill()
    yield from running


def only(outcomes: Outcomes, wanted: str) -> Outcomes:
    return {name: outcome for name, outcome in outcomes.items() if outcome == wanted}


def verdict(outcomes: Outcomes) -> dict:
    """A part's entry in the record. `ok` is None unless something failed, or all finished and some passed."""
    counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
    state = next((each for each in (FAILED, UNFINISHED, PASSED) if counts[each]), SKIPPED)
    failed = list(only(outcomes, FAILED))
    reasons = Counter(each.partition(": ")[2] for each in outcomes.values() if each.startswith(SKIPPED))
    words = [", ".join(f"{counts[each]} {each}" for each in (PASSED, FAILED, UNFINISHED) if counts[each])]
    words += [f"failed: {', '.join(failed[:5])}{', ...' * (len(failed) > 5)}"] * bool(failed)
    words += [f"{count} skipped: {reason}" for reason, count in reasons.items()]
    entry = {"ok": {PASSED: True, FAILED: False}.get(state), "state": state}
    entry["summary"] = "; ".join(filter(None, words))
    return entry if state == PASSED else entry | {"outcomes": outcomes}  # what --resume needs


def entry_of(jobs: list[Job], before: Outcomes, seconds: int) -> dict:
    """`before` is of this same code. A failure in it stands until that test or job has run again."""
    outcomes = only(before, PASSED) | {name: each for job in jobs for name, each in job.outcomes().items()}
    if UNFINISHED in outcomes.values():
        outcomes |= {
            name: FAILED for name in only(before, FAILED) if outcomes.get(name) in (None, UNFINISHED)
        }
    entry = verdict(outcomes)
    if entry["summary"] == "1 passed" and len(jobs) == 1:
        entry["summary"] = jobs[0].last_words()
    return entry | {"seconds": seconds + round(max((job.seconds for job in jobs), default=0))}


def check(
    commands: Plan, machine: dict, logs: Path, records: Path, time_limit: float, resume: bool, lanes: int
) -> int:
    """Runs the parts and gives the exit status. The log and the card's record are kept up to date."""
    deadline, card = time.monotonic() + time_limit, machine["hardware"]["gpu"]
    stamp = {**record.stamp("cuda"), "sources": record.files_hash(ROOT, SOURCES), **machine}
    before = record.load(record.update_card(records, card), [record.CARD]).get("check", {})
    # Earlier results stay only if they are of the same code and versions.
    current = all(before.get(key) == stamp[key] for key in ("sources", "versions"))
    parts = dict(before["parts"]) if current else {}
    crowded = machine["hardware"]["memory_bytes"] < ROOM_FOR_HUGE
    logs.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        open(logs / "gpu-check.log", "a" if resume else "w", 1) as log,
    ):
        jobs, begun = [], {}
        for part, named in commands.items():
            old, resumed = before.get("parts", {}).get(part, {}), resume and current
            if resumed and old.get("ok"):
                continue
            if part in NEEDS and not shutil.which(NEEDS[part]):
                parts[part] = {"ok": None, "state": SKIPPED, "summary": f"{NEEDS[part]} is not installed"}
                continue
            outcomes = old.get("outcomes", {})
            begun[part] = (outcomes, old.get("seconds", 0)) if resumed else ({}, 0)
            passed = only(begun[part][0], PASSED)
            earlier = passed | only(outcomes, FAILED)  # what failed goes first, even after a change
            for name in (name for name in named if name not in passed):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                jobs.append(Job(part, name, named[name], earlier, folder, part == "huge" and crowded))
        jobs.sort(key=lambda job: (job.alone, FAILED not in job.earlier.values()))

        def save() -> Path:
            for part, so_far in begun.items():
                parts[part] = entry_of([job for job in jobs if job.part == part], *so_far)
            return record.update_card(records, card, check={**stamp, "parts": parts})

        path = save()
        with closing(run(jobs, lanes, deadline)) as ended:
            for job in ended:
                save()
                if job:
                    report(job, log)
                    if found := job.cudnn_findings():
                        record.update_card(records, card, cudnn={**stamp, **found})
    for part in commands:
        print(f"{part:12}{parts[part]['state']:14}{parts[part]['summary']}")
    print(f"Log: {log.name}\nRecord: {path}")
    states = {parts[part]["state"] for part in commands}
    if any(UNFINISHED in parts[part].get("outcomes", {}).values() for part in commands):
        print("It did not finish. Run it again with --resume.")
    return 1 if FAILED in states else 3 if UNFINISHED in states else 0


def report(job: Job, log) -> None:
    how = UNFINISHED if job.status is None else f"exit status {job.status}"
    title, output = (
        f"{job.part}: {job.name}: {how} after {job.seconds:.0f} s",
        job.read("out") + job.read("err"),
    )
    print(f"===== {title}\n{output}", file=log)
    print(title, *(output.splitlines()[-12:] if job.status != 0 else []), sep="\n    ", flush=True)


def main() -> None:
    known = list(plan(1))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(known)}, or all; default: all but {EXTRA[0]}"
    )
    parser.add_argument("--resume", action="store_true", help="leave out what the record has as passed")
    parser.add_argument("--time-limit", type=float, default=570, help="what is left then is not finished")
    parser.add_argument("--logs", type=Path, default=ROOT / "build", help="the folder for gpu-check.log")
    parser.add_argument("--record", type=Path, default=ROOT / "references/gpu", help="the folder of records")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*known, "all"}:
        parser.error(f"no part {', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if why := backends.problem("cuda"):
        sys.exit(f"gpu-check failed: nothing was run. {why}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop the jobs and save, as for Ctrl-C
    machine = describe_machine("cuda")
    cores = min(usable_cores(), int(machine["hardware"]["memory_bytes"] / ROOM_PER_CORE))
    names = known if "all" in options.parts else options.parts or set(known) - set(EXTRA)
    chosen = {name: jobs for name, jobs in plan(cores).items() if name in names}
    lanes = max(2, cores // 2)
    try:
        sys.exit(
            check(chosen, machine, options.logs, options.record, options.time_limit, options.resume, lanes)
        )
    except BnlabError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
