"""What a front end provides for one optimizer. It converts tensors, and decides nothing."""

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

    owned: int  # the parameters whose gradients this optimizer reduces

    def summary(self) -> str:
        """Differs between ranks whose parameters do."""

    def describe(self, mask: int) -> dict[int, Parameter]: ...

    def parameters(self) -> dict[str, Array]: ...

    def stream(self, mask: int = -1) -> AbstractContextManager[object]:
        """Within it, work on these arrays is in order with the framework's own."""

    def look(self, after_pass: bool = False, for_zeros: bool = False) -> Seen:
        """With `for_zeros`, it finds out whether a change has left nothing but zeros."""

    def remember(self) -> None:
        """Keeps the next look from blaming the program for what the methods below have done."""

    def end_meeting(self) -> None:
        """As `remember`, before the program has its turn again."""

    def take_early(self, mask: int) -> bool:
        """Amid a pass, make these ready to be sent. Returns False unless all are dense."""

    def scale(self, mask: int, factor: float) -> None:
        """A factor of 0 gives zeros, even for NaN."""

    def drop(self, mask: int) -> None: ...

    def keep(self, mask: int) -> None:
        """Copy these, for `add_kept`."""

    def add_kept(self, mask: int, factor: float) -> None: ...

    def free_kept(self, still_kept: int) -> None: ...

    def park(self, mask: int) -> None:
        """Take these from their parameters, so that new gradients cannot disturb their transfer."""

    def unpark(self) -> None:
        """Give them back, with the new gradients added."""

    def read(self, mask: int, kept: int = 0) -> list[Gradient]:
        """They must exist. For those in `kept`, it gives the copy."""

    def dense(self, mask: int) -> list[Array]:
        """Over the gradients' memory. A parameter that has none gets zeros."""

    def dense_copy(self, bit: int) -> Array:
        """Of a sparse gradient, which may be missing."""

    def rows(self, bit: int, dims: int) -> Rows:
        """Of a gradient with so many sparse dimensions, which count as one. It may be missing."""

    def set_sparse(self, bit: int, dims: int, value: Gradient) -> None:
        """The inverse of `rows` and of `dense_copy`."""
