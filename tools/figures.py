"""Write the figures in README.md and docs/performance.md from the records in references/.

Each block lies between `<!-- figures: NAME -->` and `<!-- end -->`. `make cpu-bench` runs this at its end.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bnlab.bench import record as records  # noqa: E402
from bnlab.bench import targets  # noqa: E402
from bnlab.bench.cases import PEERS, TRAFFIC, TRAINING_STEPS, BenchCase, is_listed_cnn  # noqa: E402
from bnlab.bench.record import Record  # noqa: E402
from bnlab.show import Document, Table  # noqa: E402
from bnlab.show.markdown import markdown  # noqa: E402
from bnlab.zoo.images import IMAGES  # noqa: E402

PAGES = ("README.md", "docs/performance.md")
BLOCK = re.compile(r"(<!-- figures: ([a-z-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
NOT_RECORDED = "Not recorded: `make cpu-bench` writes these figures."
H100 = "gpu/nvidia-h100-80gb-hbm3"

OPERATORS = {
    "inference": "inference",
    "training forward": "train",
    "backward": "backward",
    "BN+Add+ReLU forward": "fused_train",
    "BN+Add+ReLU backward": "fused_backward",
}
MODELS = {"Marabou network": "marabou", "MLP": "mlp"}
LAYER = "bnlab.nn, vs eager"
THROUGH = {"bnlab": "NumPy", "bnlab-torch": "tensors"}
NETWORK_NAMES = {"cnn_step": "small CNN", "resnet18_step": "ResNet-18"}
ENGINES = ("onnxruntime", "openvino")
YES = {True: "yes", False: "no"}
_MANY_FAULTS = 100


def table(columns: list[str], rows: list[list]) -> str:
    return markdown(Document("", Table(columns, rows)))


def scored(record: Record) -> dict[tuple[str, str], targets.Score]:
    return {(score.title, score.contender): score for score in targets.scores(record) if score.cases}


def cases_of(record: Record, works: Iterable[str]) -> list[BenchCase]:
    return [case for case in map(BenchCase.parse, record["rows"]) if case.work in works]


def conditions(record: Record) -> str:
    hardware = record["hardware"]
    where = hardware.get("gpu") or f"{record['threads']} threads on {hardware['cpu']}"
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    return f"{where}, {record['date']}. Versions: {versions}."


def peers_timed(record: Record, work: str) -> str:
    cases = cases_of(record, [work])
    counts = Counter(p for p in PEERS["cpu"] for case in cases if targets.fastest(record, case, [p], "call"))
    return ", ".join(p if n == len(cases) else f"{p} ({n} of {len(cases)} cases)" for p, n in counts.items())


def pair(score: targets.Score) -> str:
    return f"{score.mean:.2f} ({score.median:.2f})"


def worst(score: targets.Score) -> str:
    return f"{score.worst:.2f} at {str(score.worst_case).partition(' ')[2]}"


def caveats(*runs: Record) -> list[str]:
    """Reasons to doubt these runs: other work on the machine, or a peer that failed."""
    lines = []
    if busy := sum(len(records.disturbed(run)) for run in runs):
        lines.append(f"Other processes used the cores during {busy} of these timings.")
    failed = Counter(name for run in runs for row in run["rows"].values() for name in records.failures(row))
    return lines + [
        f"{name} failed in {count} cases, and has no time there." for name, count in failed.items()
    ]


def cpu_machine(default: Record, no_mmap: Record) -> list[str]:
    where = " With mmap off: ".join(dict.fromkeys(map(conditions, (default, no_mmap))))
    return [f"{where} A copy moves {default['copy_bandwidth'] / 1e9:.1f} GB/s."]


def cpu_grid(default: Record, no_mmap: Record) -> list[str]:
    usual, strict, works = scored(default), scored(no_mmap), {**OPERATORS, **MODELS, LAYER: "nn"}
    rows = [
        [
            *(("bnlab.nn", "tensors") if title == LAYER else (title, THROUGH[name])),
            pair(usual[title, name]),
            pair(score),
            f"{score.losses} of {score.cases}",
            worst(score),
        ]
        for (title, name), score in strict.items()
        if title in works and name in THROUGH
    ]
    by_peers: dict[str, list[str]] = {}
    for title, work in works.items():
        names = " / ".join(dict.fromkeys(peers_timed(run, work) for run in (default, no_mmap)))
        by_peers.setdefault(names, []).append("bnlab.nn" if title == LAYER else title)

    def faulting(run: Record) -> int:
        best = {str(c): targets.fastest(run, c, PEERS["cpu"], "call") for c in cases_of(run, TRAFFIC)}
        faults = (run["rows"][text]["results"][peer[1]]["page_faults"] for text, peer in best.items() if peer)
        return sum(count > _MANY_FAULTS for count in faults)

    return [
        table(
            ["work", "through", "default allocator", "mmap off", "lost, mmap off", "worst, mmap off"], rows
        ),
        f"Of the operator's {len(cases_of(default, TRAFFIC))} cases, the fastest peer took more than "
        f"{_MANY_FAULTS} page faults a call in {faulting(default)} with the default allocator, and in "
        f"{faulting(no_mmap)} with mmap off.",
        *caveats(default, no_mmap),
        table(["work", "peers that were timed"], [[", ".join(w), names] for names, w in by_peers.items()]),
    ]


def cpu_fresh_shapes(fresh: Record) -> list[str]:
    rows = [
        [
            title,
            THROUGH[name],
            pair(score),
            f"{score.losses} of {score.cases}",
            worst(score),
            peers_timed(fresh, OPERATORS[title]),
        ]
        for (title, name), score in scored(fresh).items()
        if title in OPERATORS and name in THROUGH
    ]
    return [table(["work", "through", "mmap off", "lost", "worst", "peers"], rows), *caveats(fresh)]


def step_seconds(record: Record, case: BenchCase) -> tuple[float, float]:
    """Of stock PyTorch, and of the converted network."""
    results = record["rows"][str(case)]["results"]
    return results["torch"]["call"]["median"], results["bnlab"]["call"]["median"]


def cpu_steps(default: Record, no_mmap: Record) -> list[str]:
    rows = []
    for case in cases_of(no_mmap, TRAINING_STEPS):
        times = [step_seconds(run, case) for run in (default, no_mmap)]
        cells = [f"{stock / ours:.2f} ({stock * 1e3:.0f} to {ours * 1e3:.0f} ms)" for stock, ours in times]
        rows.append([NETWORK_NAMES[case.work], "x".join(map(str, case.shape)), case.layout, *cells])
    return [table(["network", "batch", "layout", "default allocator", "mmap off"], rows)]


def cpu_cnns(cnns: Record) -> list[str]:
    def line(case: BenchCase) -> list:
        ours = targets.seconds(cnns, case, "bnlab", "call")
        theirs = [(targets.fastest(cnns, case, [name], "call") or [None])[0] for name in ENGINES]
        best = min(filter(None, theirs), default=None)
        times = [time and float(f"{time * 1e3:.3g}") for time in (ours, *theirs)]
        return [case.work, "x".join(map(str, case.shape)), *times, best and f"{best / ours:.2f}"]

    def peaks(case: BenchCase) -> list[int | None]:
        found = (targets.peak_bytes(cnns, case, name) for name in ("bnlab", "onnxruntime"))
        return [size and round(size / 1e6) for size in found]

    columns, cases = ["network", "input", "bnlab", *ENGINES, "speed-up"], cases_of(cnns, IMAGES)
    goals = [
        [score.title, f"{score.mean:.2f}, worst {score.worst:.2f}", score.target, YES[score.met]]
        for score in scored(cnns).values()
        if score.title in targets.CNN_TITLES
    ]
    goals += [
        [row["what"], f"{row['seconds']:.2f} s", f"{row['target']} s", YES[row["seconds"] < row["target"]]]
        for row in targets.first_calls(cnns)
    ]
    return [
        f"{conditions(cnns)} Times are in milliseconds.",
        table(
            [*columns, "peak MB", "onnxruntime's MB"],
            [line(case) + peaks(case) for case in cases if is_listed_cnn(case)],
        ),
        table(["untuned " + columns[0], *columns[1:]], [line(c) for c in cases if not is_listed_cnn(c)]),
        table(["what", "measured", "target", "met"], goals),
        *caveats(cnns),
    ]


def cpu_cnn_headline(cnns: Record) -> list[str]:
    listed, fresh = (scored(cnns)[title, "bnlab"] for title in (targets.LISTED_CNNS, targets.FRESH_CNNS))
    rivals = [
        name
        for name in ENGINES
        if any(targets.fastest(cnns, c, [name], "call") for c in cases_of(cnns, IMAGES))
    ]
    return [
        f"Whole CNNs through `compile` run at {listed.mean:.2f}x the speed of "
        f"{'the faster of ' * (len(rivals) > 1)}{' and '.join(rivals)} "
        f"(worst {listed.worst:.2f}x), and at {fresh.mean:.2f}x (worst {fresh.worst:.2f}x) on networks and "
        "sizes that were not tuned for."
    ]


def cpu_startup(startup: Record) -> list[str]:
    rows = [[row["what"], row["seconds"], row.get("ten_times")] for row in startup["startup"]]
    return [table(["what", "seconds", "at ten times the size"], rows)]


def cpu_emulator(startup: Record) -> list[str]:
    return [table(["case", "ms"], [[what, seconds * 1e3] for what, seconds in startup["emulator"].items()])]


def cpu_headline(default: Record, no_mmap: Record) -> list[str]:
    usual, strict = scored(default), scored(no_mmap)
    rows = [
        [
            "bnlab.nn, forward and backward" if title == LAYER else title,
            *(f"{s.mean:.1f}x ({s.median:.1f}x)" for s in (score, usual[title, name])),
            f"{score.worst:.2f}x",
            peers_timed(no_mmap, OPERATORS.get(title, "nn")),
        ]
        for (title, name), score in strict.items()
        if title in ("inference", "training forward", "backward", LAYER) and name == "bnlab"
    ]
    times = [step_seconds(run, case) for run in (default, no_mmap) for case in cases_of(run, TRAINING_STEPS)]
    gains = [stock / ours for stock, ours in times]
    return [
        table(["work", "mmap off", "default allocator", "worst, mmap off", "the fastest of"], rows),
        f"That is with {no_mmap['threads']} threads. A whole network's training step runs at "
        f"{min(gains):.2f}x to {max(gains):.2f}x PyTorch's speed after `bnlab.nn.convert`.",
    ]


def gpu_machine(card: Record) -> list[str]:
    return [f"{conditions(card)} A copy moves {card['copy_bandwidth'] / 1e9:.0f} GB/s."]


def gpu_targets(card: Record) -> list[str]:
    rows = [
        [
            title,
            pair(score),
            worst(score),
            score.cases,
            score.target,
            YES.get(score.met),
        ]
        for (title, _), score in scored(card).items()
    ]
    return [table(["work", "mean (median)", "worst", "cases", "target", "met"], rows)]


def layer_losses(card: Record, dtypes: Iterable[str]) -> str:
    times = [step_seconds(card, case) for case in cases_of(card, ["nn"]) if case.dtype in dtypes]
    return f"{sum(ours > stock for stock, ours in times)} of {len(times)}"


def gpu_layer(card: Record) -> list[str]:
    lost = [case for case in cases_of(card, ["nn"]) if (t := step_seconds(card, case))[1] > t[0]]
    largest = max(lost, key=lambda case: case.bytes)
    return [
        f"`bnlab.nn` was slower than PyTorch's layer in {layer_losses(card, ['float32', 'bfloat16'])} "
        f"cases in float32 and bfloat16, and in {layer_losses(card, ['float16'])} in float16. They are not "
        f"only small ones: the largest is {str(largest).partition(' ')[2]}, "
        f"a tensor of {largest.bytes / 1e6:.0f} MB."
    ]


def gpu_headline(card: Record) -> list[str]:
    scores = scored(card)

    def against(peer: str) -> str:
        score = scores[f"train+backward kernel, vs {peer}", "bnlab"]
        return f"{score.mean:.1f}x ({score.median:.1f}x)"

    return [
        f"On an H100, in kernel time, the training forward plus backward was {against('torch')} PyTorch, "
        f"{against('cudnn')} cuDNN and {against('torch.compile')} `torch.compile`. In whole calls, "
        f"`bnlab.nn` lost to PyTorch's layer in {layer_losses(card, ['float32', 'bfloat16'])} "
        "float32 and bfloat16 cases."
    ]


_BOTH = ("cpu/default", "cpu/no-mmap")
# block: the function that gives its paragraphs, and the records that it takes
WRITERS: dict[str, tuple[Callable[..., list[str]], tuple[str, ...]]] = {
    "cpu-machine": (cpu_machine, _BOTH),
    "cpu-grid": (cpu_grid, _BOTH),
    "cpu-fresh-shapes": (cpu_fresh_shapes, ("cpu/fresh-shapes",)),
    "cpu-steps": (cpu_steps, _BOTH),
    "cpu-cnns": (cpu_cnns, ("cpu/cnns",)),
    "cpu-cnn-headline": (cpu_cnn_headline, ("cpu/cnns",)),
    "cpu-startup": (cpu_startup, ("cpu/startup",)),
    "cpu-emulator": (cpu_emulator, ("cpu/startup",)),
    "cpu-headline": (cpu_headline, _BOTH),
    "gpu-machine": (gpu_machine, (H100,)),
    "gpu-targets": (gpu_targets, (H100,)),
    "gpu-layer": (gpu_layer, (H100,)),
    "gpu-headline": (gpu_headline, (H100,)),
}


def block(name: str, root: Path = ROOT) -> str:
    writer, needed = WRITERS[name]
    paths = [root / "references" / f"{stem}.json" for stem in needed]
    paragraphs = writer(*map(records.load_bench, paths)) if all(map(Path.exists, paths)) else [NOT_RECORDED]
    return "\n" + "\n\n".join(paragraphs) + "\n\n"


def write(root: Path = ROOT) -> None:
    for page in (root / name for name in PAGES):
        page.write_text(
            BLOCK.sub(lambda found: found[1] + block(found[2], root) + found[3], page.read_text())
        )


if __name__ == "__main__":
    write()
