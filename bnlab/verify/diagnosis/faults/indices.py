"""Known mistakes in layouts and in the channel index."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bnlab.verify.diagnosis.faults.builders import fault
from bnlab.verify.diagnosis.formula import Fault, Formula


def _as_last(v: Any, f: Formula) -> Any:
    return np.moveaxis(v.reshape(f.N, *f.shape[2:], f.C), -1, 1)


def _in_last_order(v: Any, f: Formula) -> Any:
    return np.moveaxis(np.broadcast_to(v, f.shape), 1, -1).reshape(f.shape)


def indexing() -> Iterator[Fault]:
    def index(text: str, channel: Any) -> Fault:
        return fault(
            f"the channel index is wrong: {text}", "channel", lambda v, f: channel(f.flat(), f) % f.C
        )

    yield Fault(
        "the layout is misread: channels-first data (NCHW) is indexed as channels-last (NHWC), "
        "channel = i % C",
        {"x": _as_last, "dy": _as_last, "y": _in_last_order, "dx": _in_last_order},
    )
    yield Fault(
        "the layout is misread: channels-last memory (NHWC) is indexed as channels-first (NCHW), "
        "ignoring the strides",
        {"x": _in_last_order, "dy": _in_last_order, "y": _as_last, "dx": _as_last},
    )
    yield fault("dy is read in channels-last order, but x is not: their layouts differ", "dy", _in_last_order)
    yield fault("dy is read as if it had x's channels-last layout", "dy", _as_last)
    yield fault("the output is written in channels-last order (NHWC layout)", "y, dx", _in_last_order)
    yield index("it is i % C, as in a channels-last (NHWC) layout", lambda i, f: i)
    yield index("every channel uses the parameters of channel 0", lambda i, f: i * 0)
    yield index(
        "it is off by one, so each channel uses the next one's parameters", lambda i, f: i // f.inner + 1
    )
    yield index(
        "it is off by one, so each channel uses the previous one's parameters", lambda i, f: i // f.inner - 1
    )
    yield index("the channels' parameters are in reverse order", lambda i, f: -1 - i // f.inner)
    yield index("the sample's index n is used for it", lambda i, f: i // (f.inner * f.C))
    yield index("it is taken from the last axis", lambda i, f: i % f.shape[-1])
    yield index("it is (i / W) % C, where the stride should be H*W", lambda i, f: i // f.shape[-1])
    yield index("it is (i / H) % C, where the stride should be H*W", lambda i, f: i // f.shape[2])
    yield index("the plane is taken to be square, H*H for H*W", lambda i, f: i // f.shape[2] ** 2)
    yield index("the plane is taken to be square, W*W for H*W", lambda i, f: i // f.shape[-1] ** 2)
    yield index("the stride counts only two spatial axes", lambda i, f: i // (f.shape[2] * f.shape[3]))
    yield index("it is i / (N*H*W), as if channels came before samples (CNHW)", lambda i, f: i // f.n)
    yield index(
        "it lacks % C, so samples after the first use the last channel",
        lambda i, f: np.minimum(i // f.inner, f.C - 1),
    )
    for k in (4, 2, 8):
        yield index(
            f"a vector of {k} elements shares one channel, though it straddles two when H*W % {k} is not 0",
            lambda i, f, k=k: i // k * k // f.inner,
        )
