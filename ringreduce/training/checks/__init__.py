"""Checks on gradients and parameters that keep the ranks' models equal."""
