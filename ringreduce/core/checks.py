"""Checks on plain arguments."""

import math
import numbers


def whole_number(value: object, what: str, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {value}")
    return int(value)


def non_negative(value: object, what: str, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{what} must be at least 0 and {limit}, not {value}")
    return float(value)
