"""`ringreduce doctor`: finds out what is wrong with a cluster, and where."""
