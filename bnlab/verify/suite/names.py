"""What people call BatchNorm's arrays and sizes, in kernels and in saved files."""

import re
from collections.abc import Collection

_ALIASES = {
    "x": "input in inp src data bottom bottomdata indata inputdata",
    "y": "output out dst result top topdata outdata outputdata",
    "scale": "gamma weight weights scales g w",
    "bias": "beta b shift offset biases",
    "mean": (
        "mu means inputmean runningmean savedmean savemean batchmean movingmean estimatedmean rollingmean"
    ),
    "var": (
        "variance variances inputvar runningvar runningvariance batchvar batchvariance movingvar "
        "movingvariance estimatedvar estimatedvariance rollingvariance savedvar savevar"
    ),
    "inv_std": "rstd istd invstddev savedinvstd saveinvstd saveinvvariance savedinvvariance saverstd",
    "dy": "gradoutput gradout grady dout doutput topdiff",
    "dx": "gradinput gradin gradx dinput dinp bottomdiff",
    "dscale": "dgamma dweight gradweight gradscale gradgamma scalediff",
    "dbias": "dbeta gradbias gradbeta biasdiff",
    "running_mean": "inputmean oldmean movingmean rollingmean runmean",
    "running_var": "inputvar oldvar runningvariance movingvar movingvariance rollingvariance runvar",
    "new_mean": "outputmean newrunningmean",
    "new_var": "outputvar newrunningvar",
    "residual": "res skip shortcut identity addend",
    "eps": "epsilon",
    "momentum": "exponentialaveragefactor exponentialavgfactor decay",
    "relu": "fuserelu applyrelu userelu withrelu dorelu",
    "N": "batch batchsize samples numsamples rows numrows b",
    "C": "channels channel numchannels nchannels cols numcols filters features numfeatures",
    "inner": "hw hxw plane planesize spatial spatialsize spatialdim spatdim innernum imagesize",
    "H": "height",
    "W": "width",
    "total": "size numel elements numelements nelements totalelements totalsize nthreads",
}


def canonical(name: str, wanted: Collection[str]) -> str | None:
    """Which of the wanted names this one means, whatever its case and underscores."""
    key = _squash(name)
    exact = (choice for choice in wanted if _squash(choice) == key)
    return next(exact, None) or next((c for c in wanted if key in _ALIASES.get(c, "").split()), None)


def undecorated(name: str) -> str:
    """Without the marks of a pointer or of device memory: `d_input`, `x_ptr`, `mean_gpu`."""
    return re.sub(r"^(?:d|dev|device|gpu|p)_|_(?:d|dev|device|gpu|ptr|data)$", "", name)


def _squash(name: str) -> str:
    return name.lower().replace("_", "")
