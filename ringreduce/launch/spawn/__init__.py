"""The ways of starting ranks."""
