import sys

from ringreduce.cli import main

sys.exit(main())
