"""Groups gradients into buckets, each of which travels in one call."""

from ringreduce.training.passes.gradients import Parameter

# Larger buckets save calls, and smaller ones start earlier.
_BUCKET_BYTES = 8 << 20
# Smaller gradients wait for the end of the pass, so that nothing need be done for each of them.
_SMALL_BYTES = 32 << 10


class Buckets:
    def __init__(self, mask: int, params: dict[int, Parameter]) -> None:
        """`params` describes those in `mask`, by bit."""
        self.mask = mask
        self.names: dict[int, str] = {}  # by bucket, in the order to send them
        self.early: dict[int, int] = {}  # by bit, the bucket, if that may leave during the pass
        for on_gpu in (False, True):
            # A backward pass begins with the last parameters.
            bits = [bit for bit in reversed(params) if params[bit].is_on_gpu == on_gpu]
            large: list[list[int]] = []
            size = _BUCKET_BYTES
            for bit in (bit for bit in bits if params[bit].size >= _SMALL_BYTES):
                if size >= _BUCKET_BYTES:
                    large.append([])
                    size = 0
                large[-1].append(bit)
                size += params[bit].size
            for bucket in large:
                self.early |= dict.fromkeys(bucket, sum(bucket))
            small = [bit for bit in bits if bit not in self.early]
            for bucket in filter(None, [*large, small]):
                self.names[sum(bucket)] = params[bucket[0]].name[:200]
        self.early_mask = sum(self.early)
