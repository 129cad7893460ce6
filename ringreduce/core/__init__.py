"""Collectives on arrays: starting the job, checking arguments and explaining failures."""
