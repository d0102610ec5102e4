"""Prepared datasets: their stored format, their preparation, and batch loading."""
