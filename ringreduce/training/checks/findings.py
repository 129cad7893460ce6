"""A problem that all ranks which have not joined have found together."""

from typing import NamedTuple


class Diagnosis(NamedTuple):
    text: str
    # The one rank that tells the user. Rank 0 may have joined, and then knows nothing.
    reporter: int
