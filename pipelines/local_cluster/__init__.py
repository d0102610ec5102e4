"""A local cluster on loopback, without Docker: a Ray head, an MLflow server and an S3 server."""

from pipelines.local_cluster.bucket import STORAGE_URI
from pipelines.local_cluster.control import run_local_cluster, start_cluster, stop_cluster

__all__ = ["STORAGE_URI", "run_local_cluster", "start_cluster", "stop_cluster"]
