"""Everything that uses MLflow: the client, run logging and the model registry."""

from pipelines.runtime.environment import use_mlflow_defaults

with use_mlflow_defaults():  # MLflow reads some of its variables on import
    import mlflow  # noqa: F401
