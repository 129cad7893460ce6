"""Keeps the names that released versions have written into pickles.

A pickle names each class by its module. So when a class that an optimizer holds is moved or
renamed, its old name must be added here, and stay for good.
"""

import sys

from ringreduce.core.groups import process_sets, world
from ringreduce.core.tensors import compression, staging
from ringreduce.training import averager
from ringreduce.training.gradients import window

sys.modules |= {
    "ringreduce.core.compression": compression,
    "ringreduce.core.process_sets": process_sets,
    "ringreduce.core.staging": staging,
    "ringreduce.core.world": world,
    "ringreduce.training.window": window,
}
vars(averager)["Options"] = averager.AveragerOptions
