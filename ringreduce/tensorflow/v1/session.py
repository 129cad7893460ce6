"""An optimizer's update in a tf.compat.v1 graph, whose variables only a session can reach."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.tensors.arrays import Array
from ringreduce.tensorflow import bridge, graph, stepping
from ringreduce.tensorflow.v1.wrapper import V1Wrapper
from ringreduce.training.variables import Verdict
from ringreduce.training.wrapper import Pairs

# These are keys of a graph's collections. A key that is not a string is left out of a saved graph.
_SITES = ("ringreduce", "sites")
_STEP = "ringreduce step"


class _SessionVariables:
    """Reaches variables without adding operations, since a monitored session's graph is final."""

    key_of = staticmethod(bridge.key_of)
    spec_of = staticmethod(bridge.spec_of)
    gradient_of = staticmethod(bridge.gradient_of)
    tensor_of = staticmethod(bridge.tensor_of)
    working_on = staticmethod(bridge.working_on)

    def __init__(self, session: Any, feed_dict: Mapping[Any, Any]) -> None:
        self.session = session
        self._feed_dict = feed_dict

    def run(self, fetches: Any, feeds: Mapping[Any, Any]) -> Any:
        return self.session.run(fetches, {**self._feed_dict, **feeds})

    def read(self, variables: Sequence[Any]) -> list[Array]:
        return list(map(np.asarray, self.session.run(list(map(bridge.plain, variables)))))

    def write(self, variables: Sequence[Any], values: Sequence[Array]) -> None:
        setters = [bridge.plain(variable).initializer for variable in variables]
        feeds = {setter.inputs[1]: value for setter, value in zip(setters, values, strict=True)}
        self.session.run(setters, feeds)


class Site(V1Wrapper):
    """One call of `apply_gradients`. A session may run several at once, so each has a name."""

    _bound: _SessionVariables | None = None

    def build(self, pairs: Pairs, samples: Any) -> tf.Operation:
        given = stepping.placed(self, pairs)
        self._crossing, self._given = stepping.Crossing(self, given), set(given)
        step = None if self.step_variable is None else _at_start_of_run(self.step_variable)
        self._results = self._crossing.send(step, samples, lambda v: self.fitting(v, self._given))
        due, check, *grads = self._results
        always = self.averager.always_updates(samples)

        def update() -> Any:
            return self.apply(self._crossing.pairs(grads))

        # The caller's control dependencies already apply to the send. A flush must not need them.
        with tf.control_dependencies(None):
            compared = stepping.when(check, self._comparison)
            with tf.control_dependencies([compared]):
                self._update = tf.group(update() if always else stepping.when(due, update))
        with tf.init_scope():
            tf.compat.v1.add_to_collection(_SITES, self)
        return self._update

    @contextmanager
    def bound_to(self, session: Any, feed_dict: Mapping[Any, Any] | None) -> Iterator[None]:
        if session is None and (session := tf.compat.v1.get_default_session()) is None:
            raise ValueError("this optimizer's variables are in a graph. Pass session=.")
        # Use the raw session, which runs no hook and never stops.
        if hasattr(session, "run_step_fn"):
            session = session.run_step_fn(lambda step_context: step_context.session)
        self.framework = self._bound = _SessionVariables(session, feed_dict or {})
        try:
            yield
        finally:
            self.framework, self._bound = bridge, None

    def read_step(self) -> int | None:
        return super().read_step() if self._bound else None

    def write_step(self, global_step: int) -> None:
        if self._bound:
            super().write_step(global_step)

    def act(self, verdict: Verdict) -> None:
        assert self._bound
        if verdict.grads:
            values = self._crossing.flattened(self.fitting(verdict, self._given))
            self._bound.run(self._update, dict(zip(self._results, values, strict=True)))

    def learning_rate(self) -> None:
        """The rate is known only while the graph runs."""

    def optimizer_state(self, without: Collection[Any]) -> list[Any]:
        with self._update.graph.as_default():
            return self._state(without)

    def _comparison(self) -> list[tf.Tensor]:
        rate = self.rate_as_tensor()

        def work(arrays: list[Array]) -> list[Array]:
            self.averager.compare(arrays[1:], None if rate is None else arrays[0])
            return [np.array(True)]

        values = [0 if rate is None else rate, *map(bridge.plain, self.variables)]
        inputs = list(map(tf.convert_to_tensor, values))
        return graph.run(work, inputs, [tf.TensorSpec([], tf.bool)], ordered=True)


def sites_for(sites: list[Site], session: Any) -> list[Site]:
    """Return the sites in the session's graph, since an optimizer may be used in several."""
    session = session or tf.compat.v1.get_default_session()
    if session is None:
        return sites
    return [site for site in sites if site in session.graph.get_collection(_SITES)]


def sites_with_step() -> list[Site]:
    """Return the sites of the graph being built that have a global step."""
    sites = tf.compat.v1.get_collection(_SITES) if graph.is_for_session() else []
    return [site for site in sites if site.step_variable is not None]


def _at_start_of_run(global_step: Any) -> tf.Tensor:
    """Optimizers that share a step all wait for one read of it, before any of them advances it."""
    with tf.init_scope():
        reads = tf.compat.v1.get_collection_ref((_STEP, id(global_step)))
        if not reads:
            reads.append(global_step + 0)
    return reads[0]
