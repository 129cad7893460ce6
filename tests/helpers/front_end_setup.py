"""Starts a rank for the tests of TensorFlow, Keras and JAX."""

import importlib
import os
import tempfile

import pytest

import ringreduce as rr

BACKEND = os.environ["KERAS_BACKEND"]

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(1)  # where a deadlock is likeliest

if ON_GPU := "DOUBLE_BUILD" in os.environ:
    import on_device  # noqa: F401

rr.init()
if ON_GPU:
    importlib.import_module(f"double.for_{BACKEND}").install()


@pytest.fixture
def folder():
    """With `tmp_path`, the ranks would race to clear away old folders."""
    with tempfile.TemporaryDirectory() as path:
        yield path
