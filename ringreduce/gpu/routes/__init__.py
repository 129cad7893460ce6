"""The ways in which data travels between GPUs: by NCCL, or through host memory."""
