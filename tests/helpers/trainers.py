"""One interface over each front end's training loop, so that they share their tests.

A trainer has one weight array `w`, under SGD with the given learning rate and momentum. It first
compares the ranks at global step `first_check`. Keras has one back end in a process, so a job runs
the trainers of that framework.
"""

import os

import keras_trainers

BACKEND = os.environ["KERAS_BACKEND"]
TRAINERS = [keras_trainers.Keras]

if "TF_USE_LEGACY_KERAS" in os.environ:
    TRAINERS = [keras_trainers.Keras2, keras_trainers.Keras2Legacy]
elif BACKEND == "jax":
    import jax_trainers

    TRAINERS += [keras_trainers.KerasStateless, *jax_trainers.TRAINERS]
elif BACKEND == "tensorflow":
    import tensorflow_trainers

    TRAINERS += [keras_trainers.KerasFunction, *tensorflow_trainers.TRAINERS]
