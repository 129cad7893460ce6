"""Keras on PyTorch."""

from typing import Any

import numpy as np
import torch

import ringreduce.torch
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import Cast
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.keras.backends.base import Backend, Function
from ringreduce.torch import bridge
from ringreduce.torch.collectives import operations
from ringreduce.torch.compression import array_compressor
from ringreduce.training.gradients.rows import Gradient, dense


class _Torch(Backend):
    front_end = ringreduce.torch
    working_on = staticmethod(bridge.working_on)
    compressor_for_arrays = staticmethod(array_compressor)

    def array_of(self, tensor: Any) -> Array:
        return bridge.array_of(bridge.checked(torch.as_tensor(tensor), "the tensor", False))

    def tensor_of(self, gradient: Gradient, /) -> Any:
        array = dense(gradient)
        return bridge.tensor_of(array if is_on_gpu(array) else np.asarray(array))

    def untraced(self, function: Function) -> Function:
        return operations.eager(function)

    def compressor_for_front_end(self, compression: Any) -> Any:
        """`ringreduce.keras.Compression` works only on arrays, so use its twin for tensors."""
        if isinstance(compression, Cast):
            return getattr(ringreduce.torch.Compression, compression._name)
        return compression


BACKEND = _Torch()
