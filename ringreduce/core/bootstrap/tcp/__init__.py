"""The rendezvous that needs no MPI. Ranks meet once, and then call each other over TCP."""
