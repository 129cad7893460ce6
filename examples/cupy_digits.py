"""Train the network of digits.py on GPUs, one for each rank.

Run it with: ringrun -np 2 python examples/cupy_digits.py
"""

import cupy as cp  # before init(), which then gives each rank its own GPU
import numpy as np
from digits import initial_params, load_data, train

import ringreduce as rr

rr.init()
data = [cp.asarray(array) for array in load_data()]
params = {key: cp.asarray(array) for key, array in initial_params(np.random.default_rng(0)).items()}

# From here on nothing differs from the CPU: NumPy's functions and ringreduce's take CuPy arrays.
rr.broadcast_parameters(params, root_rank=0)
optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=0.1, momentum=0.9))
train(params, optimizer, *data)
