"""Keeps the names that released versions have written into pickles.

A pickle names each class and function by its module. So when a public one, or one that an
optimizer holds, is moved or renamed, its old name must be added here, and stay for good.
"""

import sys

from ringreduce.core.collectives import empty, handles, objects, reductions, transfers
from ringreduce.core.groups import process_sets, world
from ringreduce.core.tensors import compression, staging
from ringreduce.job import lifecycle
from ringreduce.training import averager, datasets
from ringreduce.training.gradients import window

sys.modules |= {
    "ringreduce.core.compression": compression,
    "ringreduce.core.empty": empty,
    "ringreduce.core.handles": handles,
    "ringreduce.core.lifecycle": lifecycle,
    "ringreduce.core.objects": objects,
    "ringreduce.core.process_sets": process_sets,
    "ringreduce.core.reductions": reductions,
    "ringreduce.core.sharding": datasets,
    "ringreduce.core.staging": staging,
    "ringreduce.core.transfers": transfers,
    "ringreduce.core.world": world,
    "ringreduce.training.window": window,
}
vars(averager)["Options"] = averager.AveragerOptions
