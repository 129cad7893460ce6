"""What the user asks of a job, by flags, files or the arguments of `ringreduce.run`."""
