"""Lets workers send values, such as a loss, to the `callbacks` on the driver."""

from typing import Any

__all__ = ["log"]

_queue: Any = None


def log(info_dict: Any) -> None:
    """Have the driver call each callback with this value. Without callbacks it does nothing."""
    if _queue is not None:
        _queue.put(info_dict)
