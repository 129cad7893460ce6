"""What differs between Keras's back ends. `backend` is the one in use."""

import importlib

import keras

from ringreduce.keras.backends.base import Backend

_NAME = keras.config.backend()
if _NAME not in ("tensorflow", "torch", "jax"):
    raise ImportError(
        f"ringreduce.keras does not work on Keras's {_NAME} back end. Set KERAS_BACKEND to "
        "tensorflow, torch or jax."
    )
backend: Backend = importlib.import_module(f"{__name__}.{_NAME}").BACKEND
