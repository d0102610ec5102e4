"""Hyperparameter sweeps: the search space, pruning, stored trials and reports."""
