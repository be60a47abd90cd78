"""Run everything that needs a GPU, and record the result for this card.

python tools/gpu_check.py [PART ...] [--logs DIR] [--record DIR] [--time-limit SECONDS]

The parts share the GPU and run at once. None of them is a timing.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bnlab import BnlabError  # noqa: E402
from bnlab.bench import record  # noqa: E402
from bnlab.bench.machine import describe_machine  # noqa: E402
from bnlab.bench.process import child_environment  # noqa: E402
from bnlab.dtypes import FLOATS  # noqa: E402
from bnlab.runtime import backends  # noqa: E402
from bnlab.runtime.cpu.threads import usable_cores  # noqa: E402

CORES = usable_cores()
NEEDS = {"memcheck": "compute-sanitizer", "racecheck": "compute-sanitizer", "standalone": "nvcc"}
EXTRA = ("other-tests",)  # only when named
ROOM_FOR_HUGE = 60e9  # with less GPU memory, "huge" waits until the rest is done


@dataclass
class Job:
    part: str
    name: str
    command: list[str]
    status: int | None = None
    out: str = ""
    err: str = ""
    seconds: float = 0
    process: subprocess.Popen | None = None

    def kill(self) -> None:
        """With its children, such as pytest's workers."""
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def plan() -> dict[str, dict[str, list[str]]]:
    """part: {job: command}, with the slowest first."""
    python, parts = [sys.executable], [sys.executable, str(ROOT / "tools/gpu_parts.py")]
    pytest = [*python, "-m", "pytest", "-q", "--tb=short", "--durations=8", "-p", "no:cacheprovider"]
    spread = [*pytest, "-n", str(max(1, min(CORES // 2, 8)))]
    reproduce = [*python, "-m", "bnlab", "reproduce", "--backend", "cuda"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    return {
        "tests": {"tests": [*spread, "-m", "gpu and not huge"]},
        "other-tests": {"other-tests": [*spread, "--slow", "-m", "not gpu and not huge"]},
        "huge": {"huge": [*pytest, "--huge", "-m", "gpu and huge"]},
        "memcheck": {"memcheck": [*sanitizer, "memcheck", *parts, "kernels"]},
        "racecheck": {"racecheck": [*sanitizer, "racecheck", *parts, "kernels"]},
        "check": {dtype.name: [*parts, "check", dtype.name] for dtype in FLOATS},
        "cudnn": {"cudnn": [*reproduce, "paddle", "--json"]},
        "published": {"published": [*reproduce, "sofie", "marabou", "daphne"]},
        "standalone": {"standalone": [*parts, "standalone"]},
        "notebooks": {
            path.stem: [*parts, "notebook", str(path)]
            for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
        },
    }


def run(job: Job, deadline: float) -> Job:
    start = time.monotonic()
    environment = child_environment(OMP_NUM_THREADS="2", PYTHONUNBUFFERED="1", ORT_DISABLE_TELEMETRY="1")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        job.process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            process_group=0,
        )
        with suppress(subprocess.TimeoutExpired):
            job.status = job.process.wait(deadline - start)
        job.kill()
        out.seek(0), err.seek(0)
        job.out, job.err, job.seconds = out.read(), err.read(), time.monotonic() - start
    return job


def summary(jobs: list[Job]) -> str:
    failed = [job.name + (" (out of time)" if job.status is None else "") for job in jobs if job.status != 0]
    if len(jobs) > 1 or jobs[0].status is None:
        return f"{len(jobs) - len(failed)} of {len(jobs)} passed" + f"; failed: {', '.join(failed)}" * bool(
            failed
        )
    if found := cudnn_findings(jobs[0]):
        return f"cuDNN {found['version']}: {found['status']} at 1025"
    return ("no output\n" + jobs[0].out).strip().splitlines()[-1].strip("= ")[:200]


def cudnn_findings(job: Job) -> dict | None:
    with suppress(ValueError):
        return json.loads(job.out)["cases"][0]["details"]["cudnn"] if job.part == "cudnn" else None
    return None


def finished(waves: list[list[Job]], deadline: float) -> Iterator[Job]:
    """Each job as it ends. The jobs of a wave run at once."""
    pool = ThreadPoolExecutor(max(2, CORES * 3 // 4))
    try:
        for wave in waves:
            for future in as_completed([pool.submit(run, job, deadline) for job in wave]):
                yield future.result()
    finally:  # on Ctrl-C, which doesn't reach their process groups
        pool.shutdown(wait=False, cancel_futures=True)
        for job in itertools.chain(*waves):
            job.kill()


def check(commands: dict, machine: dict, logs: Path, records: Path, time_limit: float) -> bool:
    """Run the parts. The log and the card's record are brought up to date as each one ends."""
    stamp, card = {**record.stamp("cuda"), **machine}, machine["hardware"]["gpu"]
    parts, jobs = earlier_parts(records, card, stamp), []
    for part, named in commands.items():
        absent = part in NEEDS and not shutil.which(NEEDS[part])
        parts[part] = {"ok": None, "summary": f"{NEEDS[part]} is not installed" if absent else "unfinished"}
        jobs += [] if absent else [Job(part, *job) for job in named.items()]
    path = record.update_card(records, card, check={**stamp, "parts": parts})
    last = [job for job in jobs if job.part == "huge" and machine["hardware"]["memory_bytes"] < ROOM_FOR_HUGE]
    logs.mkdir(parents=True, exist_ok=True)
    with open(logs / "gpu-check.log", "w", buffering=1) as log:
        for job in finished([[job for job in jobs if job not in last], last], time.monotonic() + time_limit):
            title = f"{job.part}: {job.name}: exit status {job.status} after {job.seconds:.0f} s"
            print(f"===== {title}\n{job.out}\n{job.err}", file=log)
            ending = [] if job.status == 0 else (job.out + job.err).splitlines()[-12:]
            print(title, *ending, sep="\n    ", flush=True)
            if found := cudnn_findings(job):
                record.update_card(records, card, cudnn={**stamp, **found})
            if all(other.seconds for other in jobs if other.part == job.part):
                parts[job.part] = outcome([other for other in jobs if other.part == job.part])
                record.update_card(records, card, check={**stamp, "parts": parts})
    for part in commands:
        verdict = {True: "pass", False: "FAIL", None: "not run"}[parts[part]["ok"]]
        print(f"{part:12}{verdict:9}{parts[part]['summary']}")
    print(f"Log: {log.name}\nRecord: {path}")
    return all(job.status == 0 for job in jobs)


def outcome(jobs: list[Job]) -> dict:
    ok, seconds = all(job.status == 0 for job in jobs), round(max(job.seconds for job in jobs))
    if ok and (found := cudnn_findings(jobs[0])) and found["not_run"]:
        return {"ok": None, "seconds": seconds, "summary": "the launch models passed; cuDNN is not installed"}
    return {"ok": ok, "seconds": seconds, "summary": summary(jobs)}


def earlier_parts(records: Path, card: str, stamp: dict) -> dict:
    """Results of other parts stay in the record only if they are of the same kernels and versions."""
    earlier = record.load(record.update_card(records, card), [record.CARD]).get("check", {})
    return (
        earlier["parts"] if all(earlier.get(key) == stamp[key] for key in ("templates", "versions")) else {}
    )


def main() -> None:
    commands = plan()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(commands)}, or all; default: all but {EXTRA[0]}"
    )
    parser.add_argument("--logs", type=Path, default=ROOT / "build", help="the folder for gpu-check.log")
    parser.add_argument("--record", type=Path, default=ROOT / "references/gpu", help="the folder of records")
    parser.add_argument("--time-limit", type=float, default=570, help="a part still running then has failed")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*commands, "all"}:
        parser.error(f"no part {', '.join(sorted(unknown))}: choose from {', '.join(commands)}")
    if why := backends.problem("cuda"):
        sys.exit(f"gpu-check failed: nothing was run. {why}")
    names = commands if "all" in options.parts else options.parts or set(commands) - set(EXTRA)
    chosen = {name: jobs for name, jobs in commands.items() if name in names}
    try:
        ok = check(chosen, describe_machine("cuda"), options.logs, options.record, options.time_limit)
    except BnlabError as error:
        parser.error(str(error))
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
