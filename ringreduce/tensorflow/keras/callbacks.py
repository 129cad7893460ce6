"""`ringreduce.keras.callbacks`, in place of `horovod.tensorflow.keras.callbacks`."""

from ringreduce.keras.callbacks import *  # noqa: F403
from ringreduce.keras.callbacks import __all__ as __all__
