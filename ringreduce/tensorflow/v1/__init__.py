"""The optimizers and sessions of tf.compat.v1."""
