"""The public operations on arrays and objects, and their handles."""
