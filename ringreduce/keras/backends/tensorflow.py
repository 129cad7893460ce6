"""Keras on TensorFlow."""

from typing import Any

import tensorflow as tf

from ringreduce.keras.backends.base import Backend, OptimizerAccess
from ringreduce.tensorflow import bridge, collectives, graph, stepping
from ringreduce.tensorflow.compression import array_compressor
from ringreduce.training.wrapper import Pairs


class _TensorFlow(Backend):
    front_end = collectives
    compiles_collectives = False

    array_of = staticmethod(bridge.array_of)
    tensor_of = staticmethod(bridge.tensor_of)
    working_on = staticmethod(bridge.working_on)
    gradient_of = staticmethod(bridge.gradient_of)
    key_of = staticmethod(bridge.key_of)
    spec_of = staticmethod(bridge.spec_of)
    read = staticmethod(bridge.read)
    write = staticmethod(bridge.write)
    making_variables = staticmethod(tf.init_scope)
    untraced = staticmethod(graph.unconverted)
    compressor_for_arrays = staticmethod(array_compressor)

    def step(self, wrapper: OptimizerAccess, pairs: Pairs, samples: Any) -> None:
        if graph.is_for_session():
            raise ValueError(
                "a Keras optimizer cannot average in a session. Use one of tf.compat.v1.train."
            )
        if wrapper.sparse_as_dense:
            pairs = [(bridge.densified(grad), variable) for grad, variable in pairs]
        stepping.step(wrapper, pairs, samples)

    def chose_xla_by_itself(self) -> bool:
        return any(device.device_type != "CPU" for device in tf.config.list_physical_devices())


BACKEND = _TensorFlow()
