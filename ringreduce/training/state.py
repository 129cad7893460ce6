"""Adds a format number, a kind and the global step to saved optimizer state, and checks them."""

from collections.abc import Mapping
from typing import Any

from ringreduce.core.checks import whole_number

# Raise this when the layout changes, and keep reading every earlier one.
_FORMAT = 1


def seal(kind: str, global_step: int, **fields: object) -> dict[str, Any]:
    return {"format": _FORMAT, "kind": kind, "global_step": global_step, **fields}


def unseal(state: object, kind: str, *fields: str) -> list[Any]:
    """Return the global step, then the given fields."""
    if not isinstance(state, Mapping) or "format" not in state or "kind" not in state:
        raise ValueError(f"this is not the state of {kind}. Pass what state_dict() returned.")
    if state["format"] != _FORMAT:
        raise ValueError(
            f"the state has format {state['format']!r}, and this version of ringreduce reads "
            f"format {_FORMAT}. Upgrade ringreduce."
        )
    if state["kind"] != kind:
        raise ValueError(
            f"the state was saved by {state['kind']}, not by {kind}. Load it into the same kind "
            "of optimizer; the state of a plain one goes in before wrapping it."
        )
    if missing := [field for field in ("global_step", *fields) if field not in state]:
        raise ValueError(f"the state has no {missing[0]!r}. Pass all that state_dict() returned.")
    return [whole_number(state["global_step"], "global_step"), *(state[field] for field in fields)]
