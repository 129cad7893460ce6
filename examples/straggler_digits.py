"""Train the network of digits.py while one rank is five times slower than the others.

Compare:
    ringrun -np 4 python examples/straggler_digits.py
    ringrun -np 4 python examples/straggler_digits.py --replicas-to-aggregate 3
    ringrun -np 4 python examples/straggler_digits.py --replicas-to-aggregate 1 --max-staleness 16
"""

import argparse
import time

import numpy as np
from digits import evaluate, gradients, initial_params, load_data

import ringreduce as rr

STEPS, STEPS_BETWEEN_REPORTS, BATCH = 600, 100, 32

parser = argparse.ArgumentParser()
parser.add_argument("--replicas-to-aggregate", type=int)
parser.add_argument("--max-staleness", type=int, default=0)
options = parser.parse_args()

rr.init()
train_images, test_images, train_labels, test_labels = load_data()
rng = np.random.default_rng(rr.rank())
params = initial_params(rng)
rr.broadcast_parameters(params, root_rank=0)
optimizer = rr.DistributedOptimizer(
    rr.optim.SGD(params, lr=lambda step: 0.3 / (1 + step / STEPS)),
    replicas_to_aggregate=options.replicas_to_aggregate,
    max_staleness=options.max_staleness,
)

start = time.monotonic()
for goal in range(STEPS_BETWEEN_REPORTS, STEPS + 1, STEPS_BETWEEN_REPORTS):
    while optimizer.global_step < goal:
        # From all of the data, so that none is lost with a slow rank's gradients.
        batch = rng.choice(len(train_labels), BATCH)
        time.sleep(0.025 if rr.rank() == rr.size() - 1 else 0.005)  # as a larger model would take
        optimizer.step(gradients(params, train_images[batch], train_labels[batch]))

    optimizer.join()  # ranks have made different numbers of calls, and are now at one step again
    _, accuracy = evaluate(params, test_images, test_labels)
    if rr.rank() == 0:
        print(
            f"{time.monotonic() - start:4.1f} s  global step {optimizer.global_step:3}  "
            f"dropped {optimizer.dropped_gradients:3}  test accuracy {accuracy:.1%}",
            flush=True,
        )
