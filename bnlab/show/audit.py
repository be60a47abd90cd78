"""An audit's layers in one picture, from the first node to the last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bnlab.show.style import COLORS, FAIL, MUTED, figure

_FLOOR = 1e-20  # where a variance of zero, or less, is drawn


def plot_audit(layers: Sequence[Any]) -> Any:
    ran = any(layer.error is not None for layer in layers)
    made, axes = figure(3 if ran else 1, size=(7.5, 6.5 if ran else 2.8), sharex=True, squeeze=False)
    _variances(axes[0, 0], layers)
    if ran:
        _fit(axes[1, 0], layers)
        _errors(axes[2, 0], layers)
    axes[-1, 0].set_xlabel("BatchNormalization node, in the graph's order")
    axes[-1, 0].xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return made


def plot_module_audit(layers: Sequence[Any]) -> Any:
    ran = any(layer.values_per_channel for layer in layers)
    made, axes = figure(2 if ran else 1, size=(7.5, 5 if ran else 2.8), sharex=True, squeeze=False)
    _variances(axes[0, 0], layers)
    if ran:
        ax, labels = (
            axes[1, 0],
            {"misfit": "its own misfit", "gap": "the gap so far, as a share of its output"},
        )
        for color, (field, label) in zip(COLORS, labels.items(), strict=False):
            values = np.array([getattr(layer, field) for layer in layers], float)
            ax.plot(values, "o-", markersize=3, linewidth=1, color=color, label=label)
        ax.set(title="Train mode against eval mode")
        ax.set_ylim(bottom=0)
        ax.legend()
    axes[-1, 0].set_xlabel("BatchNorm layer, in the module's order")
    axes[-1, 0].xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return made


def _strips(layers: Sequence[Any], *roles: str) -> list[Any]:
    """A position for every channel, its layer's eps, and its value in each role."""
    parts = [[np.empty(0)] * (2 + len(roles))]
    for index, layer in enumerate(layers):
        if all(role in layer.values for role in roles):
            count = layer.values[roles[0]].size
            places = index + np.linspace(-0.3, 0.3, count + 2)[1:-1]
            parts.append([places, np.full(count, layer.eps), *(layer.values[role] for role in roles)])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _variances(ax: Any, layers: Sequence[Any]) -> None:
    places, eps, var = _strips(layers, "var")
    low, var = var < eps, np.maximum(var, _FLOOR)
    ax.plot(places[~low], var[~low], ".", markersize=2, color=COLORS[0])
    ax.plot(places[low], var[low], "x", color=FAIL, label=f"{low.sum()} of {low.size:,} below eps")
    ax.plot(places, eps, "--", color=MUTED, linewidth=1, label="eps")
    ax.set(yscale="log", title=f"Stored variance of each channel (anything smaller is drawn at {_FLOOR:g})")
    ax.legend()


def _fit(ax: Any, layers: Sequence[Any]) -> None:
    places, eps, mean, var, batch_mean = _strips(layers, "mean", "var", "batch_mean")
    with np.errstate(all="ignore"):
        ax.plot(places, (batch_mean - mean) / np.sqrt(var + eps), ".", markersize=2, color=COLORS[0])
    ax.axhspan(-2, 2, color=MUTED, alpha=0.15, linewidth=0)
    ax.set(title="The inputs' mean, less the stored mean", ylabel="standard deviations")


def _errors(ax: Any, layers: Sequence[Any]) -> None:
    for field, label, color in (
        ("error", "bnlab", COLORS[0]),
        ("onnxruntime_error", "onnxruntime", COLORS[1]),
    ):
        errors = np.array([getattr(layer, field) for layer in layers], float)
        ax.plot(errors, "o-", markersize=3, linewidth=1, color=color, label=label)
    ax.set(title="Largest difference from float64", ylabel="share of the largest output")
    ax.set_ylim(bottom=0)
    ax.legend()
