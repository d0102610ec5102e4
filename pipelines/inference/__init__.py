"""Model loading, and prediction on images and video."""
