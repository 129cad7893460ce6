"""What this process knows of its launcher, and how it ends."""
