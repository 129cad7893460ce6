"""Gradient averaging and the global step, free of any framework."""
