"""Which hosts a job runs on, how they are reached, and which network joins them."""
