"""The speed targets, and how a record scores against each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from bnlab.bench.cases import PEERS, SHAPES, TRAFFIC, BenchCase, is_listed_cnn, library_of
from bnlab.bench.record import Record
from bnlab.zoo.images import IMAGES

Ratio = Callable[[BenchCase, str], float | None]  # (case, bnlab's contender) -> score; higher is better
_FUSED = ("fused_train", "fused_backward")
CNN_TITLES = LISTED_CNNS, FRESH_CNNS, CNN_MEMORY = (
    "CNNs",
    "CNNs, untuned",
    "CNNs' peak memory, vs onnxruntime",
)
_FIRST_CALLS = {"first_call_compiling": ("compiling", 15), "first_call": ("from the disk cache", 1)}


@dataclass(frozen=True)
class Score:
    """`met` is None where nothing was measured, and for what is shown but has no target, such as `out=`."""

    title: str
    contender: str
    target: str
    mean: float | None = None
    worst: float | None = None
    worst_case: str | None = None
    cases: int = 0
    met: bool | None = None
    median: float | None = None
    losses: int = 0  # cases below 1


def seconds(record: Record, case: BenchCase, contender: str, clock: str) -> float | None:
    result = record["rows"].get(str(case), {}).get("results", {}).get(contender, {})
    return result[clock]["median"] if clock in result else None


def fastest(
    record: Record, case: BenchCase, libraries: Sequence[str], clock: str
) -> tuple[float, str] | None:
    names = [name for name in record["rows"][str(case)]["results"] if library_of(name) in libraries]
    return min(((time, name) for name in names if (time := seconds(record, case, name, clock))), default=None)


def peak_bytes(record: Record, case: BenchCase, contender: str) -> int | None:
    return record["rows"][str(case)]["results"].get(contender, {}).get("peak_bytes")


def first_calls(record: Record) -> list[Record]:
    """The first calls that have a target in seconds, as rows like those of `bench.startup`."""
    return [
        {"what": f"first call of {text}, {how}", "seconds": ours[key], "target": target}
        for text, row in record["rows"].items()
        if "first_call_compiling" in (ours := row["results"]["bnlab"])
        for key, (how, target) in _FIRST_CALLS.items()
    ]


def share_of_copy(
    record: Record, case: BenchCase, time: float | None, strategy: str | None = None
) -> float | None:
    """Bytes moved a second over the copy bandwidth. The "split" strategy reads its inputs twice."""
    if not time or case.work not in TRAFFIC or "copy_bandwidth" not in record:
        return None
    return TRAFFIC[case.work][strategy == "split"] * case.bytes / time / record["copy_bandwidth"]


class _Scorer:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.cases = [BenchCase.parse(text) for text in record["rows"]]

    def speedup(self, libraries: Sequence[str], clock: str, plus: str | None = None) -> Ratio:
        """Over the fastest of `libraries`. With `plus`, each one's time for that work is added."""

        def total(case: BenchCase, time_of: Callable[[BenchCase], float | None]) -> float | None:
            parts = [case, BenchCase(plus, case.shape, case.dtype, case.layout)] if plus else [case]
            times = [time_of(part) if part in self.cases else None for part in parts]
            return sum(filter(None, times)) if all(times) else None

        def rival(case: BenchCase, library: str) -> float | None:
            return total(case, lambda part: (fastest(self.record, part, [library], clock) or [None])[0])

        def ratio(case: BenchCase, contender: str) -> float | None:
            ours = total(case, lambda part: seconds(self.record, part, contender, clock))
            theirs = [time for library in libraries if (time := rival(case, library))]
            return min(theirs) / ours if ours and theirs else None

        return ratio

    def share(self, case: BenchCase, contender: str) -> float | None:
        strategy = self.record["rows"][str(case)].get("strategy")
        return share_of_copy(self.record, case, seconds(self.record, case, contender, "kernel"), strategy)

    def memory(self, case: BenchCase, contender: str) -> float | None:
        ours, theirs = (peak_bytes(self.record, case, name) for name in (contender, "onnxruntime"))
        return theirs / ours if ours and theirs else None

    def score(
        self,
        title: str,
        works: Sequence[str],
        ratio: Ratio,
        mean: float | None = None,
        each: float | None = None,
        where: Callable[[BenchCase], bool] = lambda case: True,
    ) -> Iterator[Score]:
        """`mean` is the target for the geometric mean, and `each` for every case."""
        target = ", ".join(f"{word} {goal:.3g}" for word, goal in (("mean", mean), ("each", each)) if goal)
        cases = [case for case in self.cases if case.work in works and where(case)]
        on_cpu = self.record["backend"] == "cpu"
        for name in ("bnlab", "bnlab-torch", "bnlab-out") if on_cpu else ("bnlab",):
            found = {str(case): value for case in cases if (value := ratio(case, name))}
            if found:
                average, worst = geometric_mean(found.values()), min(found, key=found.__getitem__)
                reached = average >= (mean or 0) and found[worst] >= (each or 0)
                met = reached if target and name != "bnlab-out" else None
                middle, losses = median(found.values()), sum(value < 1 for value in found.values())
                yield Score(
                    title, name, target, average, found[worst], worst, len(found), met, middle, losses
                )
            elif name == "bnlab":
                yield Score(title, name, target)

    def cpu(self) -> Iterator[Score]:
        best = self.speedup(PEERS["cpu"], "call")
        yield from self.score("inference", ["inference"], best, 1.7, 1)
        copy = self.speedup(["copy"], "call")
        yield from self.score(
            "inference from 64 MB, vs a copy",
            ["inference"],
            copy,
            each=1 / 1.15,
            where=lambda c: c.bytes >= 64e6,
        )
        for title, work, goal in (
            ("training forward", "train", 3),
            ("backward", "backward", 2),
            ("BN+Add+ReLU forward", "fused_train", 2),
            ("BN+Add+ReLU backward", "fused_backward", 2),
            ("Marabou network", "marabou", 2),
            ("MLP", "mlp", 1.5),
            ("bnlab.nn, vs eager", "nn", 2),
        ):
            yield from self.score(title, [work], best, goal, 1)
        yield from self.score("bnlab.nn, vs a layer that only copies", ["nn"], copy)
        yield from self.score("small CNN's training step, vs eager", ["cnn_step"], best)
        yield from self.score("ResNet-18's training step, vs eager", ["resnet18_step"], best)
        yield from self.score(LISTED_CNNS, list(IMAGES), best, 1.3, 0.9, is_listed_cnn)
        yield from self.score(FRESH_CNNS, list(IMAGES), best, 1.3, 0.9, lambda case: not is_listed_cnn(case))
        yield from self.score(CNN_MEMORY, list(IMAGES), self.memory, each=1)

    def cuda(self) -> Iterator[Score]:
        def past_l2(case: BenchCase) -> bool:
            return TRAFFIC[case.work][0] * case.bytes > self.record["hardware"]["l2_bytes"]

        for work, goal in (("inference", 0.9), ("train", 0.85), ("backward", 0.85)):
            yield from self.score(
                f"{work} past L2, share of copy", [work], self.share, each=goal, where=past_l2
            )
        for clock in ("kernel", "call"):
            for library, mean, each in (("torch", 2, None), ("cudnn", None, 1), ("torch.compile", None, 1)):
                both = self.speedup([library], clock, plus="backward")
                yield from self.score(f"train+backward {clock}, vs {library}", ["train"], both, mean, each)
            for library, mean, each in (("torch", 2, None), ("torch.compile", None, 1)):
                ratio = self.speedup([library], clock)
                yield from self.score(f"BN+Add+ReLU {clock}, vs {library}", _FUSED, ratio, mean, each)
        eager = self.speedup(["torch"], "call")
        yield from self.score(
            "small call, vs torch", ["inference"], eager, each=1, where=lambda c: c.shape == SHAPES[0]
        )
        yield from self.score("Marabou network, vs torch", ["marabou"], eager, each=2)
        yield from self.score("bnlab.nn, vs torch", ["nn"], eager)
        yield from self.score("CNNs, vs torch", list(IMAGES), eager)


def scores(record: Record) -> list[Score]:
    return list(getattr(_Scorer(record), record["backend"])())
