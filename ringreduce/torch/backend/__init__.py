"""The torch.distributed backend "ringreduce"."""
