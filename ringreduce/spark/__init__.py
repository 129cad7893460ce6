"""Runs a job on Spark's executors."""

try:
    import pyspark as _pyspark  # noqa: F401
except ImportError as _error:
    raise ImportError(
        'ringreduce.spark needs PySpark. Run `pip install "ringreduce[spark]"`.'
    ) from _error

from ringreduce.spark.driver import run

__all__ = ["run"]
