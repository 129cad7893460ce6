"""Starts jobs through MPI's own launcher. Nothing here initialises MPI."""
