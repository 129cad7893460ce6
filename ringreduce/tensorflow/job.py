"""Facts about the job as tensors, and `join`."""

from collections import Counter

import numpy as np
import tensorflow as tf

from ringreduce.core.groups import world
from ringreduce.core.groups.process_sets import set_with_id
from ringreduce.core.tensors.arrays import Array
from ringreduce.tensorflow import graph
from ringreduce.tensorflow.v1.session import sites_with_step
from ringreduce.training import joining


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    return graph.about_job(set_with_id(process_set_id).size, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 on the set's members, and 0 elsewhere."""
    return graph.about_job(set_with_id(process_set_id).included, name)


def rank_op(name: str | None = None) -> tf.Tensor:
    return graph.about_job(world.rank, name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return graph.about_job(world.local_rank, name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return graph.about_job(world.local_size, name)


def is_homogeneous() -> bool:
    """Does every host have the same number of ranks?"""
    return len(set(Counter(world.world().roster.leaders).values())) == 1


@graph.unconverted
def join() -> tf.Tensor:
    """Wait until every rank has run this, and give the last that did.

    Meanwhile this rank adds zeros to the others' allreduces. Afterwards every optimizer has the
    last rank's global step, but not its variables. For that, call the optimizer's `join`.
    """
    sites = sites_with_step()  # Python cannot reach a session's variables directly.

    def work(steps: list[Array]) -> list[Array]:
        for site, step in zip(sites, steps, strict=True):
            site.averager.start_at(step)
        last = np.array(joining.join(), np.int32)
        return [last, *(np.array(site.averager.global_step, np.int64) for site in sites)]

    variables = [site.step_variable for site in sites]
    specs = [tf.TensorSpec([], tf.int32), *[tf.TensorSpec([], tf.int64)] * len(sites)]
    last, *steps = graph.run(work, list(map(tf.convert_to_tensor, variables)), specs, ordered=True)
    pairs = zip(variables, steps, strict=True)
    with tf.control_dependencies([v.assign(tf.cast(s, v.dtype.base_dtype)) for v, s in pairs]):
        return tf.identity(last)
