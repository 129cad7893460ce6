"""Elastic training for TensorFlow, with the names of `horovod.tensorflow.elastic`."""

from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ringreduce.core.tensors.arrays import Array
from ringreduce.elastic import ElasticSampler, HostsUpdatedInterrupt, ObjectState, State, run
from ringreduce.tensorflow import bridge
from ringreduce.tensorflow.graph import is_for_session
from ringreduce.training.stateful import Part
from ringreduce.training.wrapper import VariablesPart, variables_in

if TYPE_CHECKING:
    from ringreduce.keras.elastic import TensorFlowKerasState

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "TensorFlowState",
    "run",
]


class TensorFlowState(ObjectState):
    """Holds variables, by default all of a tf.compat.v1 graph's, and other values.

    `variables` may also have modules and optimizers, which must have made their variables.
    """

    def __init__(self, variables: Any = None, session: Any = None, **kwargs: Any) -> None:
        given = tf.compat.v1.global_variables() if variables is None else variables
        self.variables = list(map(bridge.plain, variables_in(given)))
        self.session = session or tf.compat.v1.get_default_session()
        if not self.variables:
            raise ValueError("the state has no variables. Pass the model's and the optimizer's.")
        if is_for_session() and self.session is None:
            raise ValueError("the variables of a tf.compat.v1 graph are in a session. Pass it too.")
        super().__init__(**kwargs)

    def _is_changed_in_place(self, value: Any) -> bool:
        return isinstance(value, tf.Variable | tf.Module) or super()._is_changed_in_place(value)

    def _parts_of(self, objects: list[Any]) -> list[Part]:
        own = [each for each in objects if isinstance(each, tf.Variable | tf.Module)]
        others = [each for each in objects if not isinstance(each, tf.Variable | tf.Module)]
        framework: Any = bridge if self.session is None else _within(self.session)
        variables = [*self.variables, *variables_in(own)]
        return [VariablesPart(framework, variables), *super()._parts_of(others)]


def _within(session: Any) -> SimpleNamespace:
    """It adds no operation, since the graph may be final."""

    def write(variables: Sequence[Any], values: Sequence[Array]) -> None:
        assignments = [variable.initializer for variable in variables]
        feeds = zip((each.inputs[1] for each in assignments), values, strict=True)
        session.run(assignments, dict(feeds))

    def read(variables: Sequence[Any]) -> list[Array]:
        return list(map(np.asarray, session.run(list(variables))))

    return SimpleNamespace(read=read, write=write, working_on=nullcontext)


def __getattr__(name: str) -> object:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ringreduce.keras import elastic  # It is imported late because it imports this package.

    return elastic.TensorFlowKerasState
