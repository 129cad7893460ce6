"""A set of ranks with its engine, and what happens when an operation on it goes wrong."""
