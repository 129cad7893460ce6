"""Every rank of a job runs this folder's tests, in step. To run one file by hand:

ringrun -np 2 python -m pytest -x tests/core/ranks/test_reductions.py
"""

import ringreduce as rr

rr.init()
