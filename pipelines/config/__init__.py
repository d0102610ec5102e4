"""The typed config of each command. Nothing here imports Ray, MLflow or torch, so validation is immediate."""
