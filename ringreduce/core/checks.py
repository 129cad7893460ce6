"""Checks on plain arguments."""

import math
import numbers

import numpy as np


def whole_number(value: object, what: str, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {value}")
    return int(value)


def finite(value: object, what: str) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{what} must be finite, not {value}")
    return float(value)


def non_negative(value: object, what: str, below: float = math.inf) -> float:
    number = finite(value, what)
    if not 0 <= number < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{what} must be at least 0{limit}, not {value}")
    return number
