"""Checksums of arrays and gradients, wherever they lie."""

from ringreduce import _native
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.training.gradients.rows import Gradient, Rows, values_of


def checksums(arrays: list[Array]) -> list[int]:
    on_gpu = list(filter(is_on_gpu, arrays))
    if not on_gpu:
        return list(map(_native.checksum, arrays))
    from ringreduce.gpu import kernels

    from_gpu = iter(kernels.checksums(on_gpu))
    return [next(from_gpu) if is_on_gpu(array) else _native.checksum(array) for array in arrays]


def gradient_checksums(grads: list[Gradient]) -> list[int]:
    sums = checksums(list(map(values_of, grads)))
    return [
        own ^ checksums([grad.indices])[0] if isinstance(grad, Rows) else own
        for grad, own in zip(grads, sums, strict=True)
    ]
