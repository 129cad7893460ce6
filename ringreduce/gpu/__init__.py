"""Runs matched operations on NCCL, through CuPy. The core loads this on first use."""
