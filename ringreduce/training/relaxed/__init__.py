"""Updates that do not wait for every rank: backup workers and bounded staleness."""
