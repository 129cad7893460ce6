"""The distributed optimizer for those of tf.compat.v1.train."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from ringreduce.core.groups.world import is_initialized, rank
from ringreduce.core.notices import logger
from ringreduce.core.ops import Adasum
from ringreduce.tensorflow import bridge, graph, stepping
from ringreduce.tensorflow.collectives import placed_on
from ringreduce.tensorflow.graph import unconverted
from ringreduce.tensorflow.tape import TapeAveraging
from ringreduce.tensorflow.v1.session import Site, sites_for
from ringreduce.tensorflow.v1.wrapper import V1Wrapper
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.wrapper import variables_in

_T = TypeVar("_T")


def _warn_of_use(plain: Any) -> None:
    """Warn if the plain optimizer updates before its wrapper is used. Updates call `_prepare`."""

    def prepare() -> None:
        _allow_use(plain)
        plain._prepare()
        if is_initialized() and rank() == 0:
            logger.warning(
                "the plain %s is applying gradients that DistributedOptimizer has not averaged. "
                "Train with the optimizer that DistributedOptimizer returns.",
                type(plain).__name__,
            )

    vars(plain)["_prepare"] = prepare


def _allow_use(plain: Any) -> None:
    vars(plain).pop("_prepare", None)


class V1Optimizer(
    tf.__internal__.tracking.DelegatingTrackableMixin,  # type: ignore[misc]
    tf.compat.v1.train.Optimizer,  # type: ignore[misc]
):
    """It adds no variable, so its checkpoints are the wrapped optimizer's."""

    def __init__(
        self, optimizer: Any, name: str | None, options: AveragerOptions, averaging: TapeAveraging
    ) -> None:
        super().__init__(optimizer)
        tf.compat.v1.train.Optimizer.__init__(
            self, False, name or f"Distributed{type(optimizer).__name__}"
        )
        self._optimizer = optimizer
        self._options = options
        self._averaging = averaging
        self._eager = V1Wrapper(optimizer, options, averaging.scale_local)
        self._sites: list[Site] = []
        _warn_of_use(optimizer)

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self._optimizer

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return sum(each.averager.policy.skipped_steps for each in (self._eager, *self._sites))

    def register_local_var(self, var: Any) -> None:
        """Each rank has its own `var`, so its gradient is not averaged."""
        self._eager.make_local(var)

    @unconverted
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """The gradients are averaged already, unless passes accumulate or the op is Adasum."""
        _allow_use(self._optimizer)
        pairs = list(self._optimizer.compute_gradients(*args, **kwargs))
        if self._options.passes_per_step > 1 or self._options.how.op is Adasum:
            return pairs
        grads, variables = [grad for grad, _ in pairs], [variable for _, variable in pairs]
        return list(
            zip(self._averaging.of(grads, variables, self._eager.local), variables, strict=True)
        )

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
        *,
        samples: Any = None,
    ) -> Any:
        """Averages the gradients unless they are already. `samples` is this rank's batch size."""
        _allow_use(self._optimizer)
        pairs = [(self._averaging.densified(grad), v) for grad, v in grads_and_vars]
        if not self._eager.takes_part:
            return self._optimizer.apply_gradients(pairs, global_step, name)
        wrapper = self._new_site() if graph.is_for_session() else self._eager
        wrapper.step_variable, wrapper.update_name = bridge.plain(global_step), name
        with placed_on(self._averaging.device):
            if isinstance(wrapper, Site):
                return wrapper.build(pairs, samples)
            stepping.step(wrapper, pairs, samples)
        return None

    @unconverted
    def minimize(
        self,
        loss: Any,
        global_step: Any = None,
        var_list: Any = None,
        gate_gradients: int = tf.compat.v1.train.Optimizer.GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
        grad_loss: Any = None,
        *,
        samples: Any = None,
    ) -> Any:
        pairs = self._optimizer.compute_gradients(
            loss,
            var_list=var_list,
            gate_gradients=gate_gradients,
            aggregation_method=aggregation_method,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
            grad_loss=grad_loss,
        )
        return self.apply_gradients(pairs, global_step, name, samples=samples)

    def flush(self, *, session: Any = None, feed_dict: Mapping[Any, Any] | None = None) -> bool:
        """Apply the passes accumulated so far, if any rank has some. Every rank must call this."""
        return any(self._for_each(V1Wrapper.flush, session, feed_dict))

    def join(
        self, *stateful: Any, session: Any = None, feed_dict: Mapping[Any, Any] | None = None
    ) -> int:
        """Call this on every rank after its last batch. Returns the last rank to do so.

        Until then this rank serves the others' updates. Then the variables, the optimizer's state,
        the global step and the variables of `stateful` are copied from that rank. `feed_dict` is
        for what an update needs besides gradients, such as its learning rate.
        """
        offered = variables_in(stateful)
        return self._for_each(lambda each: each.join(offered), session, feed_dict)[0]

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._create_or_restore_slot_variable(*args, **kwargs)

    def _new_site(self) -> Site:
        set_id = self._options.process_set.process_set_id
        name = graph.pairing_name("optimizer", self.get_name(), True, set_id)
        site = Site(self._optimizer, self._options, self._averaging.scale_local, name)
        site.local = self._eager.local
        self._sites.append(site)
        return site

    def _for_each(
        self, action: Callable[[V1Wrapper], _T], session: Any, feed_dict: Mapping[Any, Any] | None
    ) -> list[_T]:
        results = []
        for site in sites_for(self._sites, session):
            with site.bound_to(session, feed_dict):
                results.append(action(site))
        return results or [action(self._eager)]
