"""`ringreduce.keras` for `tf.keras`, under the name that replaces `horovod.tensorflow.keras`.

With `TF_USE_LEGACY_KERAS=1`, its `load_model`, `SyncBatchNormalization` and
`callbacks.BestModelCheckpoint` are for Keras 2. All other names work with both versions.
"""

import importlib as _importlib

from ringreduce.keras import *  # noqa: F403
from ringreduce.keras import __all__ as __all__
from ringreduce.keras.keras_2 import is_tf_keras as _is_tf_keras

if _is_tf_keras():
    from ringreduce.tensorflow.keras.for_tf_keras import (
        SyncBatchNormalization,  # noqa: F401
        load_model,  # noqa: F401
    )

    _importlib.import_module(f"{__name__}.callbacks")  # It takes the place of Keras 3's.
