"""Every rank of a job runs this folder's tests, in step. See tests/core/test_jobs.py."""

import ringreduce as rr

rr.init()
