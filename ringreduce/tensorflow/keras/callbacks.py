"""`ringreduce.keras.callbacks`, under the name that replaces Horovod's other one."""

from ringreduce.keras.callbacks import *  # noqa: F403
from ringreduce.keras.callbacks import __all__ as __all__
