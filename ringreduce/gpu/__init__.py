"""The GPU path, which runs matched operations on NCCL through CuPy.

A rank uses the GPU of its first GPU tensor, refuses tensors on another, and opens no context
there. A program that has not imported CuPy loads no CUDA until it meets a GPU tensor. Tensors go
through host memory in a tf.compat.v1 session, and on another maker's GPU. CuPy 13 needs a CUDA
toolkit on the machine, and has no bfloat16 arrays.

A blocking call runs on your own stream if no other collective waits to be launched. All others
run on a side stream.

- `poll` and `barrier` tell of, or wait for, the end of the work on this rank's GPU.
- TensorFlow does not expose its stream, so the host waits before and after each operation. So it
  does for another framework's tensor outside that framework's front end, where a new result is a
  CuPy array.
- A tensor that is not C-contiguous costs one copy, as does the result of an allgather or
  alltoall on the side stream. A grouped call's tensors are all on the GPU or all on the CPU.
- You can capture a CUDA graph while collectives are in flight, but not with one inside it.
- The operations of all process sets run in one order, so one can wait about 10 ms for a busy
  rank of another set.

Results and scratch memory come from the framework's allocator. For JAX they come from CuPy's
pool, so lower `XLA_PYTHON_CLIENT_MEM_FRACTION` if that runs short. You may drop a tensor as soon
as the call returns. To bound that memory, the host runs at most 256 launches, or 256 MiB of CuPy
arrays, ahead of the GPU. A PyTorch tensor from another stream needs `record_stream`, as always.
With CuPy's `MemoryAsyncPool`, keep your arrays until a graph capture has ended.

Tensors under 4 MiB that are in flight together are packed by one kernel launch, into batches of
up to 64 MiB. Larger ones are reduced where they lie, unless they travel in another type or a
reducescatter's rows do not divide evenly. 16-bit floats are rounded once only up to 16,384
elements. Longer ones round at each addition, and for an average are first divided by the next
power of two from the rank count, so small float16 values lose bits. Scaling can flush float32
and bfloat16 values under about 1e-38 times the rank count to zero.

At the deadline, or when NCCL or CUDA reports an error, all ranks abort their communicators and
raise. A stream that waits for an unfinished result would then go on with wrong data. So if any
rank has been given such a result, or does not answer within 2 s, the error is printed and the
process is killed instead. To catch these errors, `poll` until the operation has ended.
"""
