"""Lets each rank keep and update only a *shard* of an optimizer's state."""
