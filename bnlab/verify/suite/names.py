"""What people call BatchNorm's arrays and sizes, in kernels and in saved files."""

from collections.abc import Collection

_ALIASES = {
    "x": "input in inp src",
    "y": "output out dst",
    "scale": "gamma weight",
    "bias": "beta b shift offset",
    "mean": "mu inputmean runningmean savedmean savemean batchmean movingmean estimatedmean",
    "var": "variance inputvar runningvar runningvariance batchvar movingvariance estimatedvar",
    "inv_std": "rstd savedinvstd saveinvstd",
    "dy": "gradoutput gradout grady dout",
    "dx": "gradinput gradin gradx dinput",
    "dscale": "dgamma dweight gradweight gradscale",
    "dbias": "dbeta gradbias",
    "running_mean": "inputmean oldmean movingmean",
    "running_var": "inputvar oldvar runningvariance movingvariance",
    "new_mean": "outputmean newrunningmean",
    "new_var": "outputvar newrunningvar",
    "eps": "epsilon",
    "N": "batch batchsize samples rows",
    "C": "channels numchannels cols",
    "inner": "hw plane spatial spatialsize",
    "H": "height",
    "W": "width",
    "total": "size numel elements",
}


def canonical(name: str, wanted: Collection[str]) -> str | None:
    """Which of the wanted names this one means, whatever its case and underscores."""
    key = _squash(name)
    exact = (choice for choice in wanted if _squash(choice) == key)
    return next(exact, None) or next((c for c in wanted if key in _ALIASES.get(c, "").split()), None)


def _squash(name: str) -> str:
    return name.lower().replace("_", "")
