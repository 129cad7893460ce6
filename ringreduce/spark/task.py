"""What each Spark task runs. Spark reuses its Python processes, so the rank gets a new one."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile

from pyspark import BarrierTaskContext

from ringreduce.core.bootstrap.tcp.handshake import Address, dial
from ringreduce.launch.own_module import as_main, bare_command
from ringreduce.launch.rank import keepers, protocol
from ringreduce.launch.rank.tie import tie_to_parent
from ringreduce.launch.seats import Seat, place_among, variables_among

PURPOSE = "records"
_SECONDS_TO_CONNECT = 30


def keep_rank(
    call: bytes, variables: dict[str, str], torch_port: int, executable: str | None, _: object
) -> list[None]:
    """The rank's result, or its failure, goes to the driver and not through Spark."""
    context = BarrierTaskContext.get()
    rank, gpus = context.partitionId(), context.resources().get("gpu")
    address = context.getTaskInfos()[rank].address.rpartition(":")[0]
    own = Seat(address, address, gpus.addresses if gpus else [])
    seats = [Seat(*json.loads(each)) for each in context.allGather(json.dumps(own))]
    variables = {"PYTHONUNBUFFERED": "1"} | variables_among(seats, rank, torch_port) | variables
    python = executable or sys.executable
    command = [python, *as_main("ringreduce.launch.rank.worker"), protocol.HAS_OWN_CALL]
    briefing = protocol.Briefing(
        [*map(os.fsencode, command)], os.getcwdb(), {}, {}, {}, (None,) * 2
    )
    host, port = variables[protocol.LAUNCHER_VARIABLE].split()
    key, parent = variables[protocol.SECRET_VARIABLE].encode(), os.getpid()
    try:
        line = dial(Address(host, int(port)), key, rank, PURPOSE, _SECONDS_TO_CONNECT)
    except OSError as error:
        raise ConnectionError(
            f"rank {rank} on {address} cannot reach the driver at {host} port {port} ({error}). "
            "Let the executors connect to any of the driver's ports."
        ) from None
    with line, tempfile.TemporaryFile() as given:
        given.write(keepers.as_input(variables | briefing.as_variables()))
        pickle.dump((sys.path, call), given)
        given.seek(0)
        subprocess.run(
            [*bare_command("keepers"), *map(str, [rank, 1, *place_among(seats, rank)])],
            stdin=given,
            stdout=line.fileno(),
            stderr=line.fileno(),
            preexec_fn=lambda: tie_to_parent(parent, signal.SIGKILL),
        )
    return []
