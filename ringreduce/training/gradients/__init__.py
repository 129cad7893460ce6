"""Gradients as plain arrays, and how those of all ranks are combined."""
