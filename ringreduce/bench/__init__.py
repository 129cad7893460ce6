"""The `ringreduce bench` commands."""
