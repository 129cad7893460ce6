"""The collectives of horovod.torch."""
