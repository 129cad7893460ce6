"""What exists between `init` and `shutdown`. It puts the core and the GPU path together."""
