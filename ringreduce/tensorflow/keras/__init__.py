"""`ringreduce.keras`, under the name that replaces `horovod.tensorflow.keras`."""

from ringreduce.keras import *  # noqa: F403
from ringreduce.keras import __all__ as __all__
