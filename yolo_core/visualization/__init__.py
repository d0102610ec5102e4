"""Boxes drawn on images, and plots of metrics and anchors."""
