"""`ringreduce doctor`, which finds what is wrong with a host or a cluster.

It compares the hosts' versions of Python, ringreduce, MPI and NCCL, and checks CuPy, the GPUs
and `/dev/shm`. Hosts that are alike share a column, and `*` marks a difference. It then sends 16
MiB there and back between each pair of hosts, and runs an allreduce within each host, over all
hosts and on the GPUs. What merely slows a job is a note, and not a fault.
"""
