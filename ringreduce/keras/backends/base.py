"""What a Keras back end must provide. The defaults suit one that runs eagerly."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import Compressor, dtype_named, for_arrays
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.variables import Spec
from ringreduce.training.wrapper import Pairs, Wrapper

Function = TypeVar("Function", bound=Callable[..., Any])


class OptimizerAccess(Wrapper):
    """What a back end may use of a wrapped Keras optimizer."""

    optimizer: Any
    step_variable: Any
    sparse_as_dense: bool

    @abc.abstractmethod
    def passing_through(self) -> AbstractContextManager[None]:
        """Within this context, the optimizer does not average, as if it were not wrapped."""


class Backend(abc.ABC):
    """A back end also serves as the training layer's `Framework`."""

    front_end: ModuleType  # This module has the collectives for the back end's tensors.
    compiles_collectives = True

    @abc.abstractmethod
    def array_of(self, tensor: Any, /) -> Array: ...

    @abc.abstractmethod
    def tensor_of(self, gradient: Gradient, /) -> Any: ...

    @abc.abstractmethod
    def working_on(self, arrays: Sequence[Array], /) -> AbstractContextManager[object]: ...

    def gradient_of(self, tensor: Any, variable: Any, /) -> Gradient:
        return self.array_of(tensor)

    def key_of(self, variable: Any, /) -> int:
        return id(variable)

    def spec_of(self, variable: Any, /) -> Spec:
        return Spec(variable.path, tuple(variable.shape), dtype_named(variable.dtype))

    def read(self, variables: Sequence[Any], /) -> list[Array]:
        return [self.array_of(variable.value) for variable in variables]

    def write(self, variables: Sequence[Any], values: Sequence[Array], /) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(self.tensor_of(value))

    def step(self, wrapper: OptimizerAccess, pairs: Pairs, samples: Any) -> None:
        wrapper.step(wrapper.by_place(pairs), samples)

    def update(self, wrapper: OptimizerAccess, pairs: Pairs) -> None:
        """Apply gradients that have already been averaged."""
        wrapper.optimizer.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])

    def stateless_step(
        self,
        wrapper: OptimizerAccess,
        state: list[Any],
        grads: list[Any],
        values: list[Any],
        samples: Any,
    ) -> Any:
        """Keras's own `stateless_apply` calls our `apply`, which averages."""
        if samples is not None:
            raise ValueError("on this back end, stateless_apply takes no samples. Call apply.")
        return wrapper.optimizer.__class__.stateless_apply(wrapper.optimizer, state, grads, values)

    def making_variables(self) -> AbstractContextManager[object]:
        """Variables made in this context get their values at once, even during tracing."""
        return nullcontext()

    def untraced(self, function: Function) -> Function:
        """Keep the back end's compiler from tracing `function`."""
        return function

    def in_order(self, function: Function) -> Function:
        """Make `function` wait for the collectives of training steps that are still running."""
        return function

    def forget_failed_work(self) -> None:  # noqa: B027
        """Wait for steps that still run in a job that has failed, and drop their errors."""

    def forget_compiled_sizes(self) -> None:  # noqa: B027
        """Drop compiled functions that may hold the size of an earlier job."""

    def compressor_for_arrays(self, compression: Any) -> Compressor:
        return for_arrays(compression, self.tensor_of, self.array_of)

    def compressor_for_front_end(self, compression: Any) -> Any:
        return compression

    def chose_xla_by_itself(self) -> bool:
        """Does `jit_compile="auto"` mean a compiler that collectives cannot run under?"""
        return False
