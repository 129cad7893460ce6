"""Reports what a PyTorch loop does with its gradients to `training.passes`."""
