"""Every rank of a job runs this folder's tests, in step. See tests/test_front_ends.py."""

import ringreduce as rr

rr.init()
