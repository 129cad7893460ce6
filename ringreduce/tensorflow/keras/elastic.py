"""`ringreduce.keras.elastic`, in place of `horovod.tensorflow.keras.elastic`."""

from ringreduce.keras.elastic import *  # noqa: F403
from ringreduce.keras.elastic import __all__ as __all__
