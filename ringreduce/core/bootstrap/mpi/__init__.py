"""The rendezvous over MPI. No other part of a running job knows MPI or mpi4py."""
