"""Evaluation of models on prepared datasets: during training, and for `eval`, `compare` and `promote`."""
