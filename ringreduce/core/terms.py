"""What ranks must agree on in a collective call, besides its op, root and tensors."""

from collections.abc import Sequence
from typing import NamedTuple


class Terms(NamedTuple):
    """The engine only compares these. Each is in words, since error messages show it."""

    purpose: str = ""  # This is set if the program did not make the call directly.
    optimizer: str = ""  # This names the optimizer that made the call, and its global step.
    conversions: str = ""  # This lists the tensors' own dtypes, if they are sent in others.
    scales: str = ""

    def __str__(self) -> str:
        return _listed(self)

    def plus(self, other: "Terms") -> "Terms":
        if self == NO_TERMS or other == NO_TERMS:
            return other if self == NO_TERMS else self
        return Terms(*map(_listed, zip(self, other, strict=True)))


NO_TERMS = Terms()


def _listed(texts: Sequence[str]) -> str:
    return "; ".join(filter(None, texts))
