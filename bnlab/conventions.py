"""How engines update BatchNorm's running statistics. The float64 reference has its own formulas."""

from typing import NamedTuple


class Convention(NamedTuple):
    weighs_old: bool  # momentum multiplies the running value, not the batch's
    unbiased: bool  # the batch's variance divides by n - 1, not n


CONVENTIONS = {
    "pytorch": Convention(weighs_old=False, unbiased=True),
    "onnx": Convention(weighs_old=True, unbiased=False),
    "daphne": Convention(weighs_old=False, unbiased=False),
}
