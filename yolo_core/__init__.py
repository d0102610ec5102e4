"""The YOLO detector in plain PyTorch, with no dependency on Ray, MLflow or S3."""
