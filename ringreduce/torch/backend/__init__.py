"""Our backend for torch.distributed."""

NAME = "ringreduce"
