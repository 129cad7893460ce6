"""Polls and waits for asynchronous calls."""

from typing import Any, TypeAlias

from ringreduce._native import Status, Ticket

Handle: TypeAlias = Ticket


def poll(handle: Handle) -> bool:
    """Has the operation ended, so that `synchronize` will not wait? Past the timeout, it raises."""
    _check(handle)
    if handle.status is Status.PENDING:
        handle.group.engine.poll()
    if handle.status is Status.PENDING:
        handle.group.keep_deadline(handle)
        return False
    return not handle.gpu_number or bool(handle.group.gpu.has_ended(handle.group, handle))


def synchronize(handle: Handle) -> Any:
    """Wait for the operation, and return or raise what its blocking form would.

    Until then, leave the tensors alone. Operations go on while the caller computes or holds the
    GIL, and those in flight together are fused. One under 256 KiB waits about 1 ms for others,
    unless somebody waits for it. Its name is taken until this call, or until a later `barrier`.
    """
    if type(handle) is not Ticket:
        _check(handle)
    if (result := handle.collect_if_plain()) is not None:
        return result
    if handle.status is Status.PENDING:
        handle.group.wait(handle)
    result = handle.group.result(handle)
    if handle.deliver is None:
        return result
    delivered = handle.deliver(result)
    # A GPU operation's `deliver` must run every time, to make each caller's stream wait.
    if not handle.gpu_number:
        handle.deliver = lambda _: delivered  # A second call must not write in place again.
    return delivered


def _check(handle: object) -> None:
    if not isinstance(handle, Ticket):
        raise TypeError(
            f"handle must be what an asynchronous call returned, not {type(handle).__name__}"
        )
