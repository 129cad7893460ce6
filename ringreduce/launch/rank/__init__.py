"""What runs on each rank's side of the launcher. Only `worker` loads NumPy."""
