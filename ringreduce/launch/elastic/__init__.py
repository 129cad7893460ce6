"""Runs an elastic job: finds hosts, starts workers, and decides which of them train together."""
