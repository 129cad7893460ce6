"""With `sharded=True`, each rank keeps and updates a *shard* of an optimizer's state.

The gradients are still whole and averaged, and the parameters are gathered after each update. An
optimizer that treats each element by itself has its large tensors split among the ranks.
PyTorch's Adafactor, Muon and SparseAdam are divided by whole tensors, and any other is refused.

`state_dict()` raises from a step until all ranks call `consolidate_state_dict()`, and the
optimizer cannot be pickled. Load the whole state on every rank, or on one and then broadcast it.
A rank that joins hands its shard to the others. In an elastic job each commit gathers the whole
state into every rank's host memory, so no shard is lost with a rank.
"""
