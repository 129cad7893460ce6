"""Averaging for frameworks such as PyTorch, whose gradients add up on the parameters.

The program can read and change those gradients between backward passes. docs/architecture.md gives
the rules that hold here. A set of parameters is a *mask*: an integer with one bit for each, which
is quick to combine and small to send.
"""
