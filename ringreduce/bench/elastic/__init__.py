"""`ringreduce bench elastic`: a job whose workers are killed, beside the same under torchrun."""
