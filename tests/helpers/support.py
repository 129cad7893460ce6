"""Helpers for tests that run on every rank. Ranks compare notes outside the engine under test."""

import contextlib
import logging
import os
import traceback
from dataclasses import replace

import hypothesis
import ml_dtypes
import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.bootstrap.start import meet_everyone, runs_without_mpi
from ringreduce.job.lifecycle import current_job

RANK, SIZE = rr.rank(), rr.size()


class _WithoutMpi:
    """What the tests need of an MPI communicator, over a rendezvous of their own."""

    rank, size = RANK, SIZE

    def __init__(self):
        self.allgather = meet_everyone("tests", None, None).subgroup(range(SIZE)).share

    def bcast(self, thing):
        return self.allgather(thing)[0]

    def Barrier(self):
        self.allgather(None)


if runs_without_mpi():
    COMM = _WithoutMpi()
else:
    from mpi4py.MPI import COMM_WORLD as COMM

needs_mpi = pytest.mark.skipif(runs_without_mpi(), reason="uses MPI itself")
ONE_HOST = rr.local_size() == SIZE
SHARED_MEMORY = os.environ.get("RINGREDUCE_SHARED_MEMORY") != "0" and ONE_HOST

bfloat16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype("float16"), bfloat16]
FLOATS = [*HALVES, *map(np.dtype, ["float32", "float64", "longdouble"])]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPLEX = list(map(np.dtype, ["complex64", "complex128", "clongdouble"]))
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX, np.dtype(bool)]

several_ranks = pytest.mark.skipif(SIZE == 1, reason="needs 2 ranks or more")


def only_on(size):
    return pytest.mark.skipif(size != SIZE, reason=f"needs {size} ranks")


def ops_for(dtype):
    if dtype.kind == "b":
        return [rr.Min, rr.Max]
    return [rr.Sum, rr.Average] + ([] if dtype.kind == "c" else [rr.Min, rr.Max, rr.Product])


def inputs(dtype, shape, seed=0):
    """Every rank's array. Floats are few and small, so that sums and products are exact."""
    rng = np.random.default_rng(seed)
    shape = (SIZE, *np.empty(shape, bool).shape)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    real, imaginary = rng.choice([-2, -1, -0.5, 0.5, 1, 2], (2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def assert_reduced(result, everyone, op):
    dtype = everyone.dtype
    if op is rr.Average and dtype.kind in "iu":
        tolerance = float(np.iinfo(dtype).max) * 1e-15
        assert result.dtype == np.float64
        np.testing.assert_allclose(result, everyone.mean(axis=0), rtol=0, atol=tolerance)
        return
    assert result.dtype == dtype
    assert result.shape == everyone.shape[1:]
    wide = everyone.astype(np.float32) if dtype in HALVES else everyone
    ufunc = {rr.Min: np.minimum, rr.Max: np.maximum, rr.Product: np.multiply}.get(op, np.add)
    expected = np.array(ufunc.reduce(wide, dtype=wide.dtype))
    if op is rr.Average:
        # Part by part: NumPy's complex division multiplies by an inverse.
        parts = expected.reshape(-1).view(expected.real.dtype)
        parts /= SIZE
    if op is rr.Average and dtype in HALVES and not SHARED_MEMORY and SIZE > 2:
        tolerance = SIZE * float(ml_dtypes.finfo(dtype).eps)  # a running mean rounds at each hop
        np.testing.assert_allclose(result.astype(np.float32), expected, rtol=0, atol=tolerance)
    else:
        assert np.array_equal(result, expected.astype(dtype))


def assert_same_bits_everywhere(*arrays):
    assert len(set(COMM.allgather(b"".join(array.tobytes() for array in arrays)))) == 1


def assert_job_still_works():
    assert rr.allreduce(RANK + 1, op=rr.Sum) == SIZE * (SIZE + 1) // 2


def in_turn(*turns):
    """Each turn is a rank and what it does, while the others do nothing."""
    for rank, act in turns:
        if rank == RANK:
            act()
        COMM.Barrier()


def one_weight(**options):
    """A weight that starts at 0, and an optimizer that subtracts the gradient from it."""
    w = np.zeros((), np.float32)
    return w, rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), **options)


@contextlib.contextmanager
def notices():
    """Afterwards, the list holds what all ranks logged."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ringreduce").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("ringreduce").removeHandler(handler)
    messages[:] = [message for logged in COMM.allgather(messages) for message in logged]


@contextlib.contextmanager
def settings(**changed):
    """For the groups that are made within it."""
    connector = current_job()._connector
    before, connector.settings = connector.settings, replace(connector.settings, **changed)
    try:
        yield
    finally:
        connector.settings = before


def for_all(strategy, check, examples):
    """Rank 0 draws examples and shrinks them; all ranks run `check` on each."""

    def failures_on(example):
        failure = None
        try:
            check(example)
        except AssertionError:
            failure = traceback.format_exc()
        return [failure for failure in COMM.allgather(failure) if failure]

    if RANK != 0:
        while (example := COMM.bcast(None)) is not None:
            failures_on(example)
        return

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(strategy)
    def holds(example):
        failures = failures_on(COMM.bcast(example))
        assert not failures, failures[0]

    try:
        holds()
    finally:
        COMM.bcast(None)


def adasum_of(tensors):
    """The definition, in float64."""
    level = [np.asarray(each).astype(np.float64) for each in tensors]

    def pair(a, b):
        return sum((1 - np.vdot(a, b) / (2 * np.vdot(x, x))) * x for x in (a, b) if x.any()) + 0 * a

    while len(level) > 1:
        level = [*map(pair, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
    return level[0]
