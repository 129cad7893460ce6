"""Backup workers and asynchronous updates, under `replicas_to_aggregate`.

An update is made once that many ranks have a gradient ready, or all that have not joined. It is
the average over those that take part. All ranks apply the same updates in the same order, so
replicas are equal at equal global steps. The replica check compares them step for step, and at
each `flush` and `join`.

- Parameters change only within `step`, `flush` and `join`. `step` waits until its gradient is
  used or dropped, and applies every update that the rank has missed.
- Every rank makes the optimizer at the same point, and its options and parameters cannot change
  later. Loading a state, changing the learning rate by hand or stepping a second such optimizer
  needs a `flush` or `join` first. Between steps, any one rank has a valid checkpoint.
- A notice names a rank when 10 of its gradients in a row are dropped, or when it joins with none
  used.
- With `max_staleness` above 0, a loop may end up to N - 1 steps late on N ranks, so a schedule
  must hold at its last value. The wrapper sees to that for `OneCycleLR`.
- Updates wait in host memory, up to `RINGREDUCE_BACKLOG_MB` but always one, and then the other
  ranks wait. A rank also keeps a copy of the gradient that it offers.
- A thread on each rank takes part in every update, and needs the GIL a few times for each. So a
  rank that is stopped, or in a call that keeps the GIL, holds the updates up.
- For an average over m of N ranks, gradients travel multiplied by N/m, which narrows the range
  of `Compression.fp16` by that factor.
- In PyTorch, `.grad` stays each rank's own, so clipping acts before averaging. `GradScaler`,
  closures, `synchronize`, lazy parameters and pickling are refused.

In other systems' terms, `SyncReplicasOptimizer(replicas_to_aggregate=k)` is the same option
here, or `backward_passes_per_step=k // N` for k above N. Caffe's `iter_size` is
`backward_passes_per_step`. `BYTEPS_ENABLE_ASYNC` and `--cross_replica_sync=false` of
tf_cnn_benchmarks are the asynchronous mode. That benchmark's other `--variable_update` modes are
the default, except `independent`, which needs no wrapper.
"""
