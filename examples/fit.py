"""Fit a linear model. Run it with: ringrun -np 2 python examples/fit.py"""

import numpy as np

import ringreduce as rr

rr.init()
x = rr.shard(np.random.default_rng(0).normal(size=(1000, 3)))  # this rank's rows
y, w = x @ [1.0, 2.0, 3.0], np.zeros(3)
opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=0.2))
while opt.global_step < 100:
    opt.step([x.T @ (x @ w - y) / len(x)], samples=len(x))
print(opt.global_step, w.round(3))  # 100 [1. 2. 3.]
