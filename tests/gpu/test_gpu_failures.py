"""The deadline covers NCCL, and nobody reads the result of an operation that failed."""

import re
import textwrap

from gpu_jobs import REAL, run_gpu_program, with_the_double

# The first operation on a real GPU connects NCCL and compiles our kernels within the deadline.
TIMEOUT = 15 if REAL else 2
WARM_UP = """
tensor = full(3, 1)
rr.allreduce(tensor, prescale_factor=2)
rr.barrier()
nccl = None if on_device.REAL else on_device.double.nccl
"""
BUSY = "if RANK == 1: on_device.keep_busy(60)"
NOT_STARTED = r"rank 1 on \S+ made the call, but the GPU there has not started it"
POLLS = """
handle = rr.allreduce_async(tensor, name="x")
while not rr.poll(handle):
    time.sleep(0.01)
rr.synchronize(handle)
"""


def failure_of(*parts, **variables):
    source = "\n".join(map(textwrap.dedent, [WARM_UP, *parts, "os.write(1, b'carried on')"]))
    result = run_gpu_program(source, **{"RINGREDUCE_TIMEOUT": str(TIMEOUT)} | variables).failed()
    assert "carried on" not in result.stdout
    return result


def test_a_late_gpu_gets_one_warning():
    source = """
        if RANK == 1:
            on_device.keep_busy(3)
        os.write(2, b"warm\\n")
        assert host(rr.allreduce(tensor, op=rr.Sum)).tolist() == [2] * 3
    """
    source = WARM_UP + textwrap.dedent(source)
    stderr = run_gpu_program(source, RINGREDUCE_STALL_WARNING="1").succeeded().stderr
    (warning,) = re.findall("has waited.*", stderr.rpartition("warm\n")[2])
    assert re.search(rf"allreduce \(Sum\) of float32 \(3,\) on the GPU: {NOT_STARTED}", warning)


def test_a_stream_that_waits_for_a_stalled_result_never_gets_it():
    stderr = failure_of(BUSY, "host(rr.allreduce(tensor))").stderr
    assert re.search(f"gave up after {TIMEOUT} s in allreduce .*: {NOT_STARTED}", stderr)
    assert "would go on with wrong data" in stderr


def test_a_stall_is_raised_if_no_result_was_handed_over():
    stderr = failure_of(BUSY, POLLS).stderr
    assert re.search(f"gave up .* allreduce 'x' .*: {NOT_STARTED}", stderr)
    assert "Traceback" in stderr
    assert "wrong data" not in stderr


@with_the_double
def test_a_rank_that_freezes_after_the_match_is_named():
    freeze = """
        if RANK == 1:
            import signal
            on_device.double.streams.enqueue(lambda: signal.raise_signal(signal.SIGSTOP))
    """
    assert re.search(r"gave up .*: rank 1 on \S+ does not answer", failure_of(freeze, POLLS).stderr)


@with_the_double
def test_a_cut_link_is_told_from_a_late_rank():
    assert "every rank's GPU has started it" in failure_of("nccl.link_is_cut = True", POLLS).stderr


@with_the_double
def test_an_asynchronous_error_aborts_nccl_and_fails_the_job_even_if_caught():
    source = """
        nccl.link_is_cut, nccl.async_error = True, nccl.REMOTE_ERROR * RANK
        message = "cannot complete allreduce.*REMOTE_ERROR" if RANK else "has failed for rank 1 on"
        with pytest.raises(rr.RingReduceError, match=message):
            rr.allreduce(Foreign(np.ones(2)))
        while not nccl.aborted:
            time.sleep(0.01)
        with pytest.raises(rr.RingReduceError, match=message):
            host(rr.allgather(tensor))
        on_device.MPI.COMM_WORLD.Barrier()
        print("as expected", flush=True)
        sys.exit()
    """
    assert "as expected" in failure_of(source, RINGREDUCE_TIMEOUT="0").stdout


@with_the_double
def test_a_blocked_nccl_call_is_named():
    stderr = failure_of("nccl.calls_block = RANK == 1", POLLS).stderr
    assert re.search(f"gave up .*: {NOT_STARTED}", stderr)


@with_the_double
def test_a_blocked_nccl_call_ends_the_job_if_nobody_waits():
    stderr = failure_of(
        "nccl.calls_block = True; rr.allreduce_async(tensor); time.sleep(60)"
    ).stderr
    assert re.search(r"rank \d on \S+ gave up after 2 s inside CUDA or NCCL, in allreduce", stderr)


@with_the_double
def test_a_call_that_blocks_on_the_callers_thread_ends_the_job():
    stderr = failure_of("nccl.calls_block = True; rr.allreduce(tensor)").stderr
    assert re.search(r"rank \d on \S+ gave up after 2 s inside CUDA or NCCL, in allreduce", stderr)


@with_the_double
def test_an_error_halfway_through_a_launch_on_the_callers_stream_ends_the_job():
    source = """
        nccl.ncclAllReduce = None
        try:
            rr.allreduce_(tensor, prescale_factor=2)
        except rr.RingReduceError:
            time.sleep(60)
    """
    stderr = failure_of(source).stderr
    assert re.search("cannot complete allreduce .*: NcclError", stderr)
    assert "would go on with wrong data" in stderr


@with_the_double
def test_running_out_of_memory_after_the_match_cannot_be_retried():
    source = """
        def no_room(*_):
            raise MemoryError("out of GPU memory")
        if RANK == 0:
            cupy.empty = no_room
        try:
            host(rr.allgather(tensor))
        except MemoryError:
            print("would try again")
    """
    result = failure_of(source)
    assert re.search("cannot complete allgather .*: MemoryError: out of GPU", result.stderr)
    assert "would try again" not in result.stdout


@with_the_double
def test_running_out_of_memory_in_the_launch_names_the_operation():
    source = """
        def no_room(*_):
            raise MemoryError("out of GPU memory")
        cupy.empty = no_room
        rr.synchronize(rr.allgather_async(tensor, name="rows"))
    """
    stderr = failure_of(source).stderr
    assert re.search("cannot complete allgather 'rows' .*: MemoryError: out of GPU", stderr)


@with_the_double
def test_one_ranks_abort_does_not_release_anothers_stream():
    source = """
        nccl.link_is_cut = True
        if RANK == 0:
            rr.allreduce_async(tensor)
            on_device.MPI.COMM_WORLD.Barrier()
            nccl.async_error = nccl.REMOTE_ERROR
            time.sleep(60)
        result = rr.allreduce(tensor)
        on_device.MPI.COMM_WORLD.Barrier()
        host(result)
    """
    stderr = failure_of(source, RINGREDUCE_TIMEOUT="0").stderr
    assert re.search("rank 1 on .* cannot go on: the GPU path has failed for rank 0", stderr)


def test_an_exception_ends_the_job_whatever_is_in_flight():
    source = "rr.allreduce(tensor); assert RANK == 1, 'a bug'; time.sleep(60)"
    result = failure_of("if RANK == 1: on_device.keep_busy(10)", source, RINGREDUCE_TIMEOUT="0")
    assert result.status == 1
    assert "a bug" in result.stderr
