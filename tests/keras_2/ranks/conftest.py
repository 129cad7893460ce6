"""Every rank of a job runs this folder's tests. See tests/front_ends/test_front_ends.py."""

from front_end_setup import folder  # noqa: F401
