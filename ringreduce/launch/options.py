"""What a caller asks of a job, whether by flags or through `ringreduce.run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ringreduce.launch.hosts import Host

NO_ELASTIC = "ringreduce has no elastic mode. Give a fixed number of ranks and list of hosts."


@dataclass(frozen=True)
class Options:
    ranks: int | None = None  # by default, one for each slot
    hosts: Sequence[Host] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()  # names and subnets
    tcp_only: bool = False
    start_timeout: float | None = None
    mpi_args: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    as_horovod: bool = False
    output_folder: str | None = None
    tags: bool = True
    timestamps: bool = False
    verbose: bool = False
