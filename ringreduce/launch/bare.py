"""`python -IS bare.py MODULE ...` runs a module of `launch.rank` without importing NumPy."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    package = sys.modules["ringreduce"] = ModuleType("ringreduce")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    __import__(f"ringreduce.launch.rank.{sys.argv[1]}", fromlist=["main"]).main(sys.argv[2:])
