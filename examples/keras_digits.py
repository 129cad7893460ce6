"""Train a small network on scikit-learn's handwritten digits, with Keras's `fit`.

ringrun -np 2 python examples/keras_digits.py    # KERAS_BACKEND may be tensorflow, torch or jax
"""

import keras
from digits import load_data

import ringreduce.keras as hvd

hvd.init()
keras.utils.set_random_seed(hvd.rank())
images, test_images, labels, test_labels = load_data()

model = keras.Sequential(
    [keras.Input([64]), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
)
model.compile(
    hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(
    hvd.shard(images),
    hvd.shard(labels),
    batch_size=32,
    epochs=10,
    validation_data=(hvd.shard(test_images), hvd.shard(test_labels)),
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.JoinCallback(),  # the shares may differ by a batch
        hvd.callbacks.MetricAverageCallback(),
    ],
    verbose=2 if hvd.rank() == 0 else 0,
)
if hvd.rank() == 0:
    accuracy = history.history["val_accuracy"][-1]
    print(f"global step {model.optimizer.global_step}  test accuracy {accuracy:.1%}")
