"""What every Horovod front end offers alike: the build queries, Adasum, and `average=`."""

import importlib.util
from typing import Any

from ringreduce.core.ops import Average, ReduceOp, Sum, checked_op

# So that a script can compare with it. Using it raises.
Adasum = 2


def chosen_op(op: Any, average: bool | None = None) -> ReduceOp:
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Pass only one of them.")
    if op is None:
        return Sum if average is not None and not average else Average
    if op == Adasum:
        raise NotImplementedError("ringreduce has no Adasum. Use op=Average, which is the default.")
    return checked_op(op)


def nccl_built() -> int:
    """The version of the NCCL that CuPy finds, or 0."""
    if not cuda_built():
        return 0
    from ringreduce.gpu import cuda

    return int(cuda.nccl().get_version()) if cuda.nccl() else 0


def cuda_built() -> bool:
    """Is CuPy installed, which GPU tensors need?"""
    return importlib.util.find_spec("cupy") is not None


def _always(verbose: bool = False) -> bool:
    return True


def _never(verbose: bool = False) -> bool:
    return False


mpi_built = mpi_enabled = mpi_threads_supported = _always
gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _never
