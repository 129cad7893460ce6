"""Turns any framework's array into one that the engine or CuPy can use, and back."""
