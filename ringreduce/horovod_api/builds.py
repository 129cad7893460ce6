"""Horovod's functions that say which features it was built with."""

import importlib.util

from ringreduce.core.bootstrap.start import runs_without_mpi


def nccl_built() -> int:
    """The version of the NCCL that CuPy finds, or 0."""
    if not cuda_built():
        return 0
    from ringreduce.gpu.routes.over_nccl import nccl_version

    return nccl_version()


def cuda_built() -> bool:
    """Is CuPy installed, which GPU tensors need?"""
    return importlib.util.find_spec("cupy") is not None


def mpi_enabled(verbose: bool = False) -> bool:
    """Scripts ask this before they use mpi4py beside us."""
    return not runs_without_mpi()


def _always(verbose: bool = False) -> bool:
    return True


def _never(verbose: bool = False) -> bool:
    return False


mpi_built = mpi_threads_supported = _always
gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _never
