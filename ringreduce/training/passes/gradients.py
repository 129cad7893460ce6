"""How a front end exposes one optimizer's gradients. A `mask` has a bit for each parameter."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ringreduce.core.tensors.arrays import Array
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.passes.book import Seen


class Parameter(NamedTuple):
    name: str
    size: int  # in bytes
    is_on_gpu: bool


class Gradients(Protocol):
    """A gradient keeps its tensor and its memory, unless it turns from sparse to dense."""

    owned: int  # This optimizer reduces the gradients of these parameters.

    def summary(self) -> str:
        """Describe the parameters in a text that differs between ranks if they do."""

    def describe(self, mask: int) -> dict[int, Parameter]: ...

    def parameters(self) -> dict[str, Array]: ...

    def stream(self, mask: int = -1) -> AbstractContextManager[object]:
        """Return a context in which GPU work on these arrays is ordered with the framework's."""

    def look(self, after_pass: bool = False, for_zeros: bool = False) -> Seen:
        """Report changes since the last look. `for_zeros` also checks if only zeros are left."""

    def remember(self) -> None:
        """Keep the next `look` from taking ringreduce's own writes for the program's."""

    def end_meeting(self) -> None:
        """Do as `remember` does, just before control returns to the program."""

    def take_early(self, mask: int) -> bool:
        """Prepare these for sending during a pass. Returns False unless all are dense."""

    def scale(self, mask: int, factor: float) -> None:
        """A factor of 0 gives zeros, even for NaN."""

    def drop(self, mask: int) -> None: ...

    def start_afresh(self) -> None:
        """Drop all gradients and copies of them, and forget a pass that has failed."""

    def keep(self, mask: int) -> None:
        """Copy these gradients for `add_kept`."""

    def add_kept(self, mask: int, factor: float) -> None: ...

    def free_kept(self, still_kept: int) -> None: ...

    def park(self, mask: int) -> None:
        """Take these from their parameters, so that new gradients cannot disturb their transfer."""

    def unpark(self) -> None:
        """Give them back, with the new gradients added."""

    def read(self, mask: int, kept: int = 0) -> list[Gradient]:
        """Return these gradients, which must exist. Those in `kept` give the copy from `keep`."""

    def dense(self, mask: int) -> list[Array]:
        """Return arrays over the gradients' memory. A missing gradient is created as zeros."""

    def dense_copy(self, bit: int) -> Array:
        """Return a sparse gradient as a new dense array, or zeros if it is missing."""

    def rows(self, bit: int, dims: int) -> Rows:
        """Return a sparse gradient with its `dims` sparse axes merged. If missing, it is empty."""

    def set_sparse(self, bit: int, dims: int, value: Gradient) -> None:
        """Store a value in the form of `rows` or `dense_copy` as a sparse gradient."""
