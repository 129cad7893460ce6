"""Collectives on arrays. The files here hold the words that all of its folders use."""
