"""Groups gradients into *buckets*, each of which is sent in one call.

A parameter is known by one bit, and a bucket by the sum of its parameters' bits. A bucket of large
gradients is *early*: it can be sent once it is full, while the backward pass is still running.
"""

from ringreduce.training.passes.gradients import Parameter

# Larger buckets save calls, and smaller ones start earlier.
_BUCKET_BYTES = 8 << 20
# Smaller gradients are sent after the pass, so that their hooks have no work to do during it.
_SMALL_BYTES = 32 << 10


class Buckets:
    def __init__(self, mask: int, params: dict[int, Parameter]) -> None:
        self.mask = mask
        self.names: dict[int, str] = {}  # by bucket, in sending order
        self.early: dict[int, int] = {}  # This maps a parameter's bit to its early bucket.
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
