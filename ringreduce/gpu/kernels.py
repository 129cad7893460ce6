"""The Python side of kernels.cu."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ringreduce.core.tensors import cuda

_SOURCE = Path(__file__).with_name("kernels.cu")
# These are the types of kernels.cu, in its order, with their sizes.
SIZES = {
    **{f"{sign}int{8 * size}": size for size in (1, 2, 4, 8) for sign in ("", "u")},
    "constant": 0,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "nan_low32": 4,
    "nan_high32": 4,
    "float64": 8,
    "nan_low64": 8,
    "nan_high64": 8,
}
_CODES = {name: code for code, name in enumerate(SIZES)}
_PIECE = np.dtype(
    [(name, np.uint64) for name in ("source", "target", "count", "first_block")]
    + [(name, np.float64) for name in ("divisor", "factor")]
    + [(name, np.int32) for name in ("source_type", "target_type")]
)
_TILE = 8192
_MOST_CHECKSUM_BLOCKS = 256


class Place(NamedTuple):
    """An address that is known only at launch: entry `slot` of a list, plus `offset` bytes."""

    slot: int
    offset: int = 0


class Piece(NamedTuple):
    """target = source / divisor * factor"""

    source: Place
    source_type: str
    target: Place
    target_type: str
    length: int
    divisor: float = 1
    factor: float = 1

    @property
    def only_copies(self) -> bool:
        return self.source_type == self.target_type and self.divisor == self.factor == 1


class Conversion(NamedTuple):
    """One launch, over some rows of a Table."""

    first_row: int
    rows: int
    blocks: int

    def steps(self, table: cuda.GpuArray) -> list[cuda.Step]:
        if not self.rows:
            return []
        first = table.data.ptr + self.first_row * _PIECE.itemsize
        return [cuda.launching(_SOURCE, "convert", self.blocks, first, self.rows)]


class Table:
    """The pieces of several launches, made once and uploaded with each use's addresses."""

    def __init__(self, launches: list[list[Piece]]) -> None:
        rows: list[tuple[float, ...]] = []
        slots: list[tuple[int, int]] = []
        self.conversions: list[Conversion] = []
        for pieces in launches:
            first_row, blocks = len(slots), 0
            for piece in pieces:
                length, types = piece.length, (piece.source_type, piece.target_type)
                if piece.only_copies:
                    length, types = length * SIZES[piece.source_type], ("uint8", "uint8")
                offsets = (piece.source.offset, piece.target.offset)
                codes = (_CODES[types[0]], _CODES[types[1]])
                rows.append((*offsets, length, blocks, piece.divisor, piece.factor, *codes))
                slots.append((piece.source.slot, piece.target.slot))
                blocks += -(-length // _TILE)
            self.conversions.append(Conversion(first_row, len(pieces), blocks))
        self._words = np.array(rows, _PIECE).view(np.uint64).reshape(-1, _PIECE.itemsize // 8)
        self._slots = np.array(slots, np.intp)

    def uploaded(self, addresses: list[int]) -> cuda.GpuArray:
        """Return a copy on the GPU with the addresses filled in, or None if there are no rows."""
        if not self._words.size:
            return None
        words = self._words.copy()
        words[:, :2] += np.array(addresses, np.uint64)[self._slots]
        return cuda.long_lived(words)


def checksums(arrays: list[cuda.GpuArray]) -> list[int]:
    """Return a checksum of each array's bytes in C order. Only the sums leave the device."""
    with cuda.on_device(cuda.device_of(arrays[0])):
        sums = cuda.from_host(np.zeros(len(arrays), np.uint64))
        arrays = [array.astype(array.dtype, order="C", copy=False) for array in arrays]
        for index, array in enumerate(arrays):
            blocks = min(_MOST_CHECKSUM_BLOCKS, 1 + array.nbytes // _TILE)
            arguments = array.data.ptr, array.nbytes, sums.data.ptr + 8 * index
            cuda.launching(_SOURCE, "checksum", blocks, *arguments)()
        return list(map(int, sums.get()))
