"""Follows a running job: its output, its deadlines, and how it ends."""
