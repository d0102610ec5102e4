"""Training without Ray: the plan of a run, augmentation, the optimizers and the step."""
