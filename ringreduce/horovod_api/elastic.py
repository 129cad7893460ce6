"""Horovod's elastic mode, which ringreduce does not have."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(
        f"elastic.{name}: ringreduce has no elastic mode. Train on a fixed number of ranks and "
        "save checkpoints, which resume on any number."
    )
