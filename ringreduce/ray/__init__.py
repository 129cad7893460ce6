"""Runs a job on Ray's actors."""

try:
    import ray as _ray  # noqa: F401
except ImportError as _error:
    raise ImportError('ringreduce.ray needs Ray. Run `pip install "ringreduce[ray]"`.') from _error

from ringreduce.ray import ray_logger
from ringreduce.ray.executor import RayExecutor

__all__ = ["RayExecutor", "ray_logger"]
