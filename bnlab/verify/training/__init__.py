"""Faults of training, found in a PyTorch module with no file: `audit(module, inputs)`."""
