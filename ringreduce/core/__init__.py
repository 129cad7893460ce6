"""Collectives on arrays. The files at this level hold what all of the subpackages share."""
