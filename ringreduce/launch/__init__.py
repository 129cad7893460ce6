"""`ringrun` and `ringreduce.run`, which start a job's ranks and follow them to their end.

`ringrun` runs the `mpiexec` beside the MPI library that the ranks will load, or else the one on
`PATH`. It works as root and with more ranks than cores, and pins no rank. A command may have
120,000 bytes.

- It puts its own environment's `bin` first on `PATH`. Unless you have set them,
  `OMP_NUM_THREADS` is each rank's share of the cores, and `PYTHONUNBUFFERED` is 1.
- It sets `HOROVOD_RANK`, `HOROVOD_SIZE`, `HOROVOD_LOCAL_RANK` and `HOROVOD_LOCAL_SIZE`.
- With several ranks it sets torch's `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE` and
  `NODE_RANK`, unless you have set `RANK` but not `WORLD_SIZE`. If only one rank runs Trainer or
  the like, remove `LOCAL_RANK` there. `MASTER_ADDR` and `MASTER_PORT` get defaults.
- Other hosts get the launcher's variables, except for `*_VISIBLE_DEVICES`, `GPU_DEVICE_ORDINAL`,
  `TMPDIR`, `HOST`, `HOSTNAME`, `DISPLAY`, `XAUTHORITY`, `KRB5CCNAME`, `SSH_*`, `DBUS_*`, XDG's
  session variables and shell functions.
- Under MPI a `sitecustomize`, which also runs yours, keeps mpi4py from waiting for the other
  ranks when one exits with a failure. Plain `mpirun` has no such guard.
- Rank 0 gets stdin. `mpiexec` suits typing but not data: Open MPI 5.0 never passes on the end of
  input and drops more than 4 KiB at a time for another host, and MPICH aborts if much goes
  unread.
- In a terminal the ranks get terminals too, and progress bars take turns on one line. A file or
  a notebook gets a bar's state every 5 s. `--output-filename` first empties its files.

A signal goes once to the process that called `init()`, and to its data loaders and wrapper
scripts only after that process has ended. SIGTERM, SIGHUP and Ctrl-C start the grace period, and
a second Ctrl-C ends it. SIGUSR1 and SIGUSR2 are passed on with no deadline, and Ctrl-Z suspends
the ranks. When a rank ends, what it has left running gets SIGTERM.

A rank that ends normally lets the others work on. After an uncaught exception, other threads get
2 s to finish, `multiprocessing` children are terminated, and exit handlers get 60 s.
`os._exit(0)` skips leaving the job, and is a failure. Nothing is left in `/dev/shm`, but for a
small file under MPICH's own `mpiexec`.

A hostfile may have 1 MiB. A host is a name or an IPv4 address, has 1 slot unless `slots` or
`max_slots` says otherwise, and gains slots if it is listed again. Hosts are filled in order.
With no hosts given, `ringrun` reads the file that `PBS_NODEFILE`, `HYDRA_HOST_FILE`,
`I_MPI_HYDRA_HOST_FILE` or Open MPI's default hostfile variable names. ssh accepts a new host's
key unless you have set `StrictHostKeyChecking`.

Of several subnets that the hosts share, it prefers the one that ssh took, and with none it takes
ssh's way through the router. The choice reaches the libraries as `RINGREDUCE_INTERFACE`,
`OMPI_MCA_btl_tcp_if_include`, `FI_TCP_IFACE`, `NCCL_SOCKET_IFNAME` and, without RDMA devices,
`UCX_NET_DEVICES`. Your own values win.

Under Slurm, an `-np` beyond the tasks is spread evenly over the nodes, and `-H` can pick some of
them. With other hosts in `-H`, or with `-p` or `-i`, the allocation is ignored. If `srun` may
not check the nodes, the network is left to MPI.

If a host falls silent while no rank waits for it, `ringrun` ends the job 4 s after the deadline.
Beyond a cut link, ranks outside a collective end when ssh or MPI's daemon loses its connection,
which by Linux's default takes 15 minutes.

`HOROVOD_START_TIMEOUT` is the default of `--start-timeout`, for which 0 is none.
"""
