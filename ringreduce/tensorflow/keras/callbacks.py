"""`ringreduce.keras.callbacks`, in place of `horovod.tensorflow.keras.callbacks`."""

from ringreduce.keras.callbacks import *  # noqa: F403
from ringreduce.keras.callbacks import __all__ as __all__
from ringreduce.keras.keras_2 import is_tf_keras as _is_tf_keras

if _is_tf_keras():
    from ringreduce.tensorflow.keras.for_tf_keras import (
        BestModelCheckpoint,  # noqa: F401
    )
