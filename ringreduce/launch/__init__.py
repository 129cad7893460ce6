"""`ringrun` and `ringreduce.run`, which start a job's ranks and follow them to their end."""
