"""What the wrappers of TensorFlow's and Keras's optimizers share, outside compiled functions.

A variable's *place* is its index among those that the optimizer trains. Its *key* identifies it.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ringreduce.core.collectives.objects import spread_object
from ringreduce.core.collectives.submit import submit_by_device
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import to_host
from ringreduce.core.terms import Terms
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.broadcasts import StateEntry, check_entries
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.gradients.rows import Gradient, values_of
from ringreduce.training.stateful import Part, TrainingState
from ringreduce.training.variables import Spec, VariableAverager, Verdict

Pairs = Sequence[tuple[Any, Any]]  # (gradient, variable)


class Framework(Protocol):
    def key_of(self, variable: Any, /) -> int: ...
    def spec_of(self, variable: Any, /) -> Spec: ...
    def read(self, variables: Sequence[Any], /) -> list[Array]: ...
    def write(self, variables: Sequence[Any], values: Sequence[Array], /) -> None: ...
    def gradient_of(self, tensor: Any, variable: Any, /) -> Gradient: ...
    def tensor_of(self, gradient: Gradient, /) -> Any: ...

    def working_on(self, arrays: Sequence[Array], /) -> AbstractContextManager[object]:
        """Return a context for GPU work on views of the framework's tensors."""


class Wrapper(abc.ABC):
    def __init__(
        self,
        framework: Framework,
        model: str,
        options: AveragerOptions,
        scale_local: bool,
        name: str | None = None,
    ) -> None:
        self.framework = framework
        self.averager = VariableAverager(model, options, self, scale_local, name)
        self.variables: list[Any] = []  # the trained variables, by place
        self.step_variable: Any = None
        self.local: dict[int, Any] = {}  # by key
        self._places: dict[int, int] = {}
        # This has, by key, the initial values of variables that were first seen after a snapshot.
        self._initial: dict[int, Array] | None = None

    @abc.abstractmethod
    def apply(self, pairs: Pairs) -> Any:
        """Run the wrapped optimizer's update."""

    @abc.abstractmethod
    def rate_as_tensor(self) -> Any:
        """Return the learning rate for a function that is being compiled, or None."""

    @abc.abstractmethod
    def learning_rate(self) -> Any:
        """Return an array, or None if the rate is not known."""

    @abc.abstractmethod
    def optimizer_state(self, without: Collection[Any]) -> list[Any]:
        """Return the optimizer's variables, built if need be, except those kept for `without`."""

    @property
    def takes_part(self) -> bool:
        """As in Horovod, a rank outside the process set trains alone."""
        return self.averager.options.process_set.included() is not False

    def read_step(self) -> int | None:
        if self.step_variable is None:
            return None
        return int(self.framework.read([self.step_variable])[0])

    def write_step(self, global_step: int) -> None:
        if self.step_variable is not None:
            self.framework.write([self.step_variable], [np.array(global_step)])

    def make_local(self, variable: Any) -> None:
        self.local[self.framework.key_of(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return self.framework.key_of(variable) in self.local

    def places_of(self, variables: Iterable[Any]) -> list[int]:
        """Return each variable's place. A new variable gets the next free one."""
        places, known = [], len(self.variables)
        for variable in variables:
            key = self.framework.key_of(variable)
            places.append(self._places.setdefault(key, len(self._places)))
            if len(self._places) > len(self.variables):
                self.variables.append(variable)
        if self._initial is not None and len(self.variables) > known:
            new = self._values([])
            self._initial = {key: value.copy() for key, value in new.items()} | self._initial
        spec_of = self.framework.spec_of
        self.averager.describe(
            [spec_of(each)._replace(local=self.is_local(each)) for each in self.variables]
        )
        return places

    def by_place(self, pairs: Pairs) -> dict[int, Any]:
        placed = zip(self.places_of(variable for _, variable in pairs), pairs, strict=True)
        given = [(place, grad) for place, (grad, _) in placed if grad is not None]
        if not given:
            raise ValueError("No gradients provided for any variable. Check the loss.")
        if len(grads := dict(given)) < len(given):
            raise ValueError("a variable has two gradients in one step. Pass their sum.")
        return grads

    def step(self, given: dict[int, Any], samples: Any, averaged: Collection[int] = ()) -> None:
        gradient_of = self.framework.gradient_of
        grads = {place: gradient_of(grad, self.variables[place]) for place, grad in given.items()}
        with self.framework.working_on(list(map(values_of, grads.values()))):
            step, rate = self.read_step(), self.learning_rate()
            self.act(self.averager.take(grads, step, rate, samples, averaged))

    def act(self, verdict: Verdict) -> None:
        self.compare(verdict)
        if verdict.grads:
            tensor_of, grads = self.framework.tensor_of, sorted(verdict.grads.items())
            self.apply([(tensor_of(grad), self.variables[place]) for place, grad in grads])

    def fitting(self, verdict: Verdict, given: Collection[int]) -> Verdict:
        """Raise unless the verdict has just the places that the update was compiled for."""
        if odd := verdict.grads and verdict.grads.keys() ^ given:
            raise MismatchError(
                f"variable {self.framework.spec_of(self.variables[min(odd)]).label!r} has a "
                "gradient on some ranks and None on others, which a compiled update cannot apply. "
                "Pass zeros in place of None."
            )
        return verdict

    def compare(self, verdict: Verdict) -> None:
        if verdict.check_replicas:
            values = self.framework.read(self.variables)
            self.averager.compare(values, self.learning_rate())

    def flush(self, has_joined: bool = False) -> bool:
        if not self.takes_part:
            return False
        self.places_of([])
        before = self.read_step()
        before = self.averager.global_step if before is None else before
        with self.framework.working_on(values := self.framework.read(self.variables)):
            # No callback has set the learning rate of a rank that has joined.
            self.act(self.averager.drain(values, None if has_joined else self.learning_rate()))
        return self.averager.global_step > before

    def join(self, offered: Sequence[Any]) -> int:
        return self.averager.serve(lambda: self.flush(has_joined=True), self.state(offered))

    def state(self, offered: Sequence[Any]) -> TrainingState:
        """Return all that training changes. Syncing it skips local variables and passes."""
        averager = self.averager
        return TrainingState(
            [averager.counts_part(), averager.passes_part(), _Variables(self, offered)]
        )

    def read_all(self, offered: Sequence[Any]) -> dict[int, Array]:
        if self._initial is None and not self.variables:
            self._initial = {}
        return self._values(offered)

    def write_all(self, offered: Sequence[Any], values: dict[int, Array]) -> None:
        known, variables = (self._initial or {}) | values, self._by_key(offered, without={})
        keys = [key for key in variables if key in known]
        self.framework.write([variables[key] for key in keys], [known[key] for key in keys])

    def _values(self, offered: Sequence[Any]) -> dict[int, Array]:
        """Read the values into host memory, since a GPU seldom has room for a second model."""
        variables = self._by_key(offered, without={})
        values = self.framework.read(list(variables.values()))
        return dict(zip(variables, map(to_host, values), strict=True))

    def _by_key(self, offered: Sequence[Any], without: dict[int, Any]) -> dict[int, Any]:
        """Return the trained variables, the optimizer's own and those `offered`."""
        everything = [*self.variables, *self.optimizer_state(without.values()), *offered]
        keyed = {self.framework.key_of(variable): variable for variable in everything}
        return {key: variable for key, variable in keyed.items() if key not in without}

    def copy_from(self, source: int, offered: Sequence[Any]) -> None:
        """Collective. Takes over the optimizer's state, and those `offered` that are not local."""
        self.places_of(self._same_as_on(source, self.variables, offered))
        own_step = [] if self.step_variable is None else [self.step_variable]
        for variable in self._same_as_on(source, own_step, offered):
            self.step_variable = variable
            offered = [*offered, variable]
        shared = list(self._by_key(offered, without=self.local).values())
        spread_variables(self.averager.group, self.framework, shared, source)

    def _same_as_on(self, source: int, own: Sequence[Any], offered: Sequence[Any]) -> list[Any]:
        """Return `own`. A rank that has had no data picks from `offered` as `source` has."""
        group, key_of = self.averager.group, self.framework.key_of
        places = {key_of(variable): place for place, variable in enumerate(offered)}
        theirs = spread_object(
            group, lambda: [places.get(key_of(v)) for v in own], source, "places"
        )
        if own or not theirs:
            return list(own)
        with group.refusing(Kind.ALLGATHER):
            if None in theirs or max(theirs) >= len(offered):
                raise ValueError(
                    "the optimizer has not seen its variables on this rank. Build the model on "
                    "every rank and pass it too, with any global step: optimizer.join(model)."
                )
        return [offered[place] for place in theirs]


class _Variables(Part):
    def __init__(self, wrapper: Wrapper, offered: Sequence[Any]) -> None:
        super().__init__(
            lambda: wrapper.read_all(offered), lambda values: wrapper.write_all(offered, values)
        )
        self._wrapper, self._offered = wrapper, offered

    def sync(self, group: Group, root_rank: int) -> None:
        self._wrapper.copy_from(root_rank, self._offered)


class VariablesPart(Part):
    """Variables that belong to no wrapped optimizer."""

    def __init__(self, framework: Framework, variables: Sequence[Any]) -> None:
        super().__init__(
            lambda: list(map(to_host, framework.read(variables))),
            lambda values: framework.write(variables, values),
        )
        self._framework, self._variables = framework, variables

    def sync(self, group: Group, root_rank: int) -> None:
        spread_variables(group, self._framework, self._variables, root_rank)


def variables_in(things: Any) -> list[Any]:
    """Collect the variables from variables, lists of them, models, layers and optimizers."""
    found: list[Any] = []
    is_one = hasattr(things, "assign") or not isinstance(things, Iterable)
    for thing in [things] if is_one else things:
        if isinstance(thing, list | tuple):
            found += variables_in(thing)
        elif hasattr(thing, "non_trainable_weights"):  # A layer's `variables` include random state.
            found += thing.weights
        elif hasattr(thing, "variables"):
            found += thing.variables() if callable(thing.variables) else thing.variables
        elif hasattr(thing, "assign"):
            found.append(thing)
        else:
            raise TypeError(
                f"{type(thing).__name__} objects cannot be copied between ranks. Pass variables, "
                "or a model, layer or optimizer."
            )
    return found


def spread_variables(
    group: Group, framework: Framework, variables: Sequence[Any], root_rank: int
) -> None:
    with group.refusing(Kind.BROADCAST):
        values = framework.read(variables)
    with framework.working_on(values):
        framework.write(variables, values_of_root(group, variables, values, root_rank))
    restart_schedules()


def values_of_root(
    group: Group,
    variables: Sequence[Any],
    values: Sequence[Array],
    root_rank: int,
    name: str | None = None,
) -> list[Array]:
    """Collective. Variables pair up by place, since made-up names can differ between ranks."""

    def accept(place: int, own: StateEntry, theirs: StateEntry) -> StateEntry:
        # A tf.Variable may have been declared with dimensions left open.
        fits = getattr(variables[place].shape, "is_compatible_with", lambda _: False)
        return StateEntry(theirs.name, own.dtype, theirs.shape if fits(theirs.shape) else own.shape)

    labels = [f"{label_of(each)} (variable {place})" for place, each in enumerate(variables)]
    return spread_entries(group, labels, values, root_rank, accept, name)


def spread_entries(
    group: Group,
    labels: Sequence[str],
    values: Sequence[Array],
    root_rank: int,
    accept: Callable[[int, StateEntry, StateEntry], StateEntry],
    name: str | None = None,
) -> list[Array]:
    """Collective. `accept` returns the entry closest to the root's that this rank can take."""
    own = [
        StateEntry(label, v.dtype.name, v.shape) for label, v in zip(labels, values, strict=True)
    ]
    theirs = spread_object(group, lambda: own, root_rank, "names and shapes", name)
    with group.refusing(Kind.BROADCAST, name):
        paired = list(map(accept, range(len(own)), own, theirs))
        check_entries(paired + own[len(paired) :], theirs, root_rank)
        sent = [
            value if value.shape == entry.shape else np.zeros_like(value, shape=entry.shape)
            for value, entry in zip(values, theirs, strict=True)
        ]
    return submit_by_device(group, Kind.BROADCAST, sent, 0, root_rank, Terms("variables"), name)


def label_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)
