"""What is timed: the grid of works, shapes, dtypes and layouts."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from bnlab.errors import InputError
from bnlab.zoo.images import IMAGES, UNTUNED

Shape = tuple[int, ...]

# work: how many full-size tensors it reads or writes (at the least, and if both passes read from memory)
TRAFFIC = {
    "inference": (2, 2),
    "train": (2, 3),
    "backward": (3, 5),
    "fused_train": (3, 4),
    "fused_backward": (5, 8),
}
NETWORKS = {"marabou": [(1, 2)], "mlp": [(1, 16), (256, 16), (65536, 16)]}
TRAINING_STEPS = {"cnn_step": (64, 3, 32, 32), "resnet18_step": (8, 3, 224, 224)}  # on the CPU only
CNNS = tuple(name for name in IMAGES if name not in UNTUNED)  # "cnns" stands for them all
CNN_BATCHES = {"cpu": (1, 8), "cuda": (1, 32)}
WORKS = (*TRAFFIC, *NETWORKS, "nn", *TRAINING_STEPS, *CNNS)
DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
LAYOUTS = ("nchw", "nhwc")
PEERS = {
    "cpu": ("torch", "torch.compile", "onnxruntime", "openvino"),
    "cuda": ("torch", "torch.compile", "cudnn"),
}

SHAPES: list[Shape] = [
    (1, 2, 2, 2),
    (1025, 512),
    (65536, 64),
    (8, 64, 56, 56),
    (32, 64, 112, 112),
    (32, 256, 14, 14),
    (32, 2048, 7, 7),
    (16, 3, 224, 224),
]
_QUICK: list[Shape] = [(1025, 512), (8, 64, 56, 56)]
_PAST_L2: Shape = (256, 512, 14, 14)  # larger than any GPU's L2, but one channel fits in shared memory
_RESNET = [(64, 112), (64, 56), (128, 28), (256, 14), (512, 7)]
_MOST_ELEMENTS = 2**30


@dataclass(frozen=True)
class BenchCase:
    """`shape` is always (N, C, ...). `layout` says where the channels lie in memory."""

    work: str
    shape: Shape
    dtype: str = "float32"
    layout: str = "nchw"

    def __str__(self) -> str:
        return f"{self.work} {'x'.join(map(str, self.shape))} {self.dtype} {self.layout}"

    @classmethod
    def parse(cls, text: str) -> "BenchCase":
        work, shape, dtype, layout = text.split()
        return cls(work, parse_shape(shape), dtype, layout)

    @property
    def bytes(self) -> int:
        """The size of one full tensor, such as x."""
        return math.prod(self.shape) * DTYPES[self.dtype]


def parse_shape(text: str) -> Shape:
    """From "8,64,56,56", "8x64x56x56" or "(8, 64, 56, 56)"."""
    words = re.split(r"\s*[,x]\s*", text.strip("()[] "))
    if not 2 <= len(words) <= 5 or not all(word.isdecimal() and int(word) for word in words):
        raise InputError(f"{text!r} is not a shape. Give 2 to 5 positive sizes, such as 8,64,56,56.")
    shape = tuple(map(int, words))
    if math.prod(shape) > _MOST_ELEMENTS:
        raise InputError(f"Shape {text} has more than 2^30 elements, the most that the benchmark takes.")
    return shape


def fresh_shapes(seed: int, count: int, backend: str) -> list[Shape]:
    """Awkward shapes, with sizes spread evenly on a log scale. Every fourth has rank 2."""
    draw = random.Random(seed)
    smallest, largest = (12, 24.5) if backend == "cpu" else (14, 26)
    shapes = []
    for index in range(count):
        elements = 2 ** (smallest + (largest - smallest) * (index + draw.random()) / count)
        channels = round(2 ** draw.uniform(1.5, min(11, math.log2(elements) - 6)))
        side = round(2 ** draw.uniform(1.5, min(7.5, math.log2(elements / channels / 2) / 2)))
        inner = () if index % 4 == 1 else (side, side + draw.randrange(3))
        shapes.append((max(2, round(elements / channels / math.prod(inner))), channels, *inner))
    return shapes


def is_listed_cnn(case: BenchCase) -> bool:
    """One of the CNNs, batches and image sizes that the CPU kernels were tuned on."""
    return case.work in CNNS and case.shape[0] in CNN_BATCHES["cpu"] and case.shape[1:] == IMAGES[case.work]


def _fits(name: str, shape: Shape) -> bool:
    """Whether the CNN takes this input. All but the MNIST one end in a mean, so their size is free."""
    channels, *sides = IMAGES[name]
    if name == "mnist_cnn" or (shape[1], len(shape) - 2) != (channels, len(sides)):
        return shape[1:] == IMAGES[name]
    return all(given >= max(32, side // 7) for given, side in zip(shape[2:], sides, strict=True))


def _cnn_cases(backend: str, work: str, seed: int | None, shapes: Sequence[Shape]) -> list[BenchCase]:
    """With a seed, the group is the untuned networks and three of the others, at sizes drawn from it."""
    names = list(CNNS) if work == "cnns" else [work]
    for shape in shapes:
        if not any(_fits(name, shape) for name in names):
            usual = ",".join(map(str, (1, *IMAGES[names[0]])))
            raise InputError(f"{work} can't take an input of shape {shape}. Give one such as {usual}.")
    cases = [BenchCase(name, shape) for name in names for shape in shapes if _fits(name, shape)]
    if seed is None:
        return cases or [BenchCase(name, (n, *IMAGES[name])) for name in names for n in CNN_BATCHES[backend]]
    draw = random.Random(seed)
    if work == "cnns":
        names = [*UNTUNED, *draw.sample([name for name in CNNS if name != "mnist_cnn"], 3)]
    for name in names:
        channels, *sides = IMAGES[name]
        if name != "mnist_cnn":
            low, high = (1, 3) if name == "vgg11" else (0.4, 1.2)
            sides = [round(side * draw.uniform(low, high)) for side in sides]
        cases.append(BenchCase(name, (draw.choice((1, 2, 3, 5)), channels, *sides)))
    return cases


def choose(given: Sequence[str], known: Sequence[str], what: str) -> list[str]:
    """Values of a repeatable option, which may also be joined by commas."""
    words = [word for text in given for word in text.split(",")]
    for word in words:
        if word not in known:
            raise InputError(f"Unknown {what} {word!r}. Use one of: {', '.join(known)}.")
    return list(dict.fromkeys(words))


def grid(
    backend: str = "cpu",
    *,
    full: bool = False,
    seed: int | None = None,
    works: Sequence[str] = (),
    shapes: Sequence[Shape] = (),
    dtypes: Sequence[str] = (),
    layouts: Sequence[str] = (),
) -> list[BenchCase]:
    """The cases to time. Each axis that is given replaces that axis of the quick or the full grid."""
    on_gpu = backend == "cuda"
    own_shapes = [*shapes, *(fresh_shapes(seed, 8 if full else 3, backend) if seed is not None else ())]
    usual = [*TRAFFIC, *NETWORKS, "nn", *(TRAINING_STEPS if full and not on_gpu else ())]
    usual = [*(TRAFFIC if own_shapes else usual), *["cnns"] * (full and not shapes)]
    works = choose(works, (*WORKS, *UNTUNED, "cnns"), "work") or usual
    dtypes = choose(dtypes, list(DTYPES), "dtype") or list(DTYPES)[: 2 + on_gpu if full else 1]
    layouts = choose(layouts, LAYOUTS, "layout") or LAYOUTS
    listed = SHAPES + [_PAST_L2] * on_gpu if full else _QUICK
    resnet = [(32 if on_gpu else 8, channels, side, side) for channels, side in _RESNET]
    cases = []
    for work in works:
        if work in NETWORKS:
            cases += [BenchCase(work, shape) for shape in NETWORKS[work] if "float32" in dtypes]
            continue
        if work in (*IMAGES, "cnns"):
            cases += _cnn_cases(backend, work, seed, shapes) * ("float32" in dtypes)
            continue
        if work in TRAINING_STEPS:
            if on_gpu:
                raise InputError(f"{work} is timed on the cpu back end only.")
            shape = TRAINING_STEPS[work]
            cases += [BenchCase(work, shape, layout=layout) for layout in layouts if "float32" in dtypes]
            continue
        chosen = own_shapes or ((resnet if full else resnet[1::2]) if work == "nn" else listed)
        for dtype, layout, shape in itertools.product(dtypes, layouts, chosen):
            if work != "inference" and math.prod(shape) == shape[1]:
                raise InputError(
                    f"Training needs two values a channel, and {shape} has one. Use --work inference."
                )
            cases.append(BenchCase(work, shape, dtype, layout if len(shape) > 2 else "nchw"))
    if not cases:
        raise InputError("No case is left: the networks run in float32 only.")
    return list(dict.fromkeys(cases))


def library_of(contender: str) -> str:
    """A contender is named after its library, with any variant after a hyphen: "bnlab-out"."""
    return contender.partition("-")[0]
