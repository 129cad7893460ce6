"""Train a small network on scikit-learn's handwritten digits, in plain NumPy.

Run it with: ringrun -np 2 python examples/digits.py
"""

import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ringreduce as rr

EPOCHS = 20
BATCH = 64  # over all ranks, so that the result does not depend on their number
HIDDEN = 64

Params = dict[str, np.ndarray]


def initial_params(rng: np.random.Generator) -> Params:
    return {
        "w1": rng.normal(0, math.sqrt(2 / 64), (64, HIDDEN)).astype(np.float32),
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": rng.normal(0, math.sqrt(1 / HIDDEN), (HIDDEN, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }


def forward(params: Params, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden layer, and each digit's log-probability."""
    hidden = np.maximum(images @ params["w1"] + params["b1"], 0)
    logits = hidden @ params["w2"] + params["b2"]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def gradients(params: Params, images: np.ndarray, labels: np.ndarray) -> Params:
    """Of the mean cross-entropy."""
    hidden, log_probabilities = forward(params, images)
    d_logits = np.exp(log_probabilities)
    d_logits[np.arange(len(labels)), labels] -= 1
    d_logits /= len(labels)
    d_hidden = (d_logits @ params["w2"].T) * (hidden > 0)
    return {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }


def evaluate(params: Params, images: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the loss and the accuracy. Each rank scores its own share."""
    own_labels = rr.shard(labels)
    _, log_probabilities = forward(params, rr.shard(images))
    loss = -log_probabilities[np.arange(len(own_labels)), own_labels].sum()
    correct = (log_probabilities.argmax(axis=1) == own_labels).sum()
    loss, correct = rr.grouped_allreduce([loss, correct], op=rr.Sum)
    return float(loss) / len(labels), int(correct) / len(labels)


def load_data() -> list[np.ndarray]:
    """Return the training images, the test images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(
        (images / 16).astype(np.float32), labels, stratify=labels, random_state=0
    )


def train(params: Params, optimizer: rr.DistributedOptimizer, *data: np.ndarray) -> None:
    train_images, test_images, train_labels, test_labels = data
    if rr.rank() == 0:
        print(f"training on {len(train_labels)} images with {rr.size()} rank(s)")
    for epoch in range(1, EPOCHS + 1):
        order = np.random.default_rng(epoch).permutation(len(train_labels))
        for start in range(0, len(order), BATCH):
            own = rr.shard(order[start : start + BATCH])
            grads = gradients(params, train_images[own], train_labels[own])
            optimizer.step(grads, samples=len(own))

        loss, _ = evaluate(params, train_images, train_labels)
        _, accuracy = evaluate(params, test_images, test_labels)
        if rr.rank() == 0:
            print(
                f"epoch {epoch:2}/{EPOCHS}  global step {optimizer.global_step:3}  "
                f"train loss {loss:.4f}  test accuracy {accuracy:.1%}",
                flush=True,
            )


def main() -> None:
    rr.init()
    params = initial_params(np.random.default_rng(rr.rank()))
    rr.broadcast_parameters(params, root_rank=0)
    optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=0.1, momentum=0.9))
    train(params, optimizer, *load_data())


if __name__ == "__main__":
    main()
