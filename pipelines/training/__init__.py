"""Training runs: the driver (from `run`, without torch) and the Ray Train workers (from `worker`)."""
