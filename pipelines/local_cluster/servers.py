"""The commands that start the three servers, and the environment variables of the servers and their clients."""

import contextlib
import os
import secrets
import socket
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import joblib  # runtime.resources would import Ray before `isolate_environment` has run

from pipelines.local_cluster.bucket import STORAGE_URI
from pipelines.runtime import ray_compat
from pipelines.runtime.environment import MLFLOW_DEFAULTS

_HOST = "127.0.0.1"
_RESERVED_CPUS = 6  # logical CPUs, so that workers and Tune's trial drivers cannot starve Ray Data's tasks
_ISOLATED_PREFIXES = ("AWS_", "MLFLOW_", "RAY_", "XDG_")


class Server(NamedTuple):
    command: list[str]
    health_url: str


def configure_servers(state_directory: Path) -> tuple[dict[str, Server], dict[str, str]]:
    """Return the servers by name, on ports that are free now, and the environment variables of their clients."""
    s3_port, mlflow_port, dashboard_port, agent_port, gcs_port, ray_client_port = _find_free_ports(6)
    s3_command = _build_command("moto.server", f"--host={_HOST}", f"--port={s3_port}")
    mlflow_command = _build_command(
        "mlflow",
        "server",
        f"--host={_HOST}",
        f"--port={mlflow_port}",
        "--workers=1",
        f"--backend-store-uri=sqlite:///{quote(str(state_directory))}/mlflow.db",
        f"--artifacts-destination={STORAGE_URI}/mlflow",
    )
    ray_command = _build_command(
        "ray.scripts.scripts",
        "start",
        "--head",
        "--block",
        f"--port={gcs_port}",
        f"--dashboard-port={dashboard_port}",
        f"--ray-client-server-port={ray_client_port}",
        f"--dashboard-agent-listen-port={agent_port}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        f"--num-cpus={joblib.cpu_count() + _RESERVED_CPUS}",
    )
    servers = {
        "s3": Server(s3_command, f"http://{_HOST}:{s3_port}"),
        "mlflow": Server(mlflow_command, f"http://{_HOST}:{mlflow_port}/health"),
        "ray": Server(ray_command, f"http://{_HOST}:{agent_port}/api/healthz"),  # the agent starts last
    }
    client_variables = {
        "RAY_API_SERVER_ADDRESS": f"http://{_HOST}:{dashboard_port}",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "MLFLOW_TRACKING_URI": f"http://{_HOST}:{mlflow_port}",
        "AWS_ENDPOINT_URL": f"http://{_HOST}:{s3_port}",
        "AWS_ACCESS_KEY_ID": "local-cluster",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    return servers, client_variables


def isolate_environment(state_directory: Path, client_variables: dict[str, str]) -> None:
    """Point this process and its children to the local cluster, not the user's own Ray, S3, MLflow and home.

    This is permanent, so only the processes of `pipelines.submit` and `pipelines.local_cluster` call it.
    """
    for name in list(os.environ):
        if name.startswith(_ISOLATED_PREFIXES):
            del os.environ[name]
    home_directory = state_directory / "home"
    home_directory.mkdir(exist_ok=True)
    os.environ.update(
        MLFLOW_DEFAULTS
        | ray_compat.DRIVER_DEFAULTS
        | ray_compat.create_dashboard_home(home_directory)
        | ray_compat.get_loopback_environment(client_variables["RAY_AUTH_TOKEN"])
        | client_variables
    )
    os.environ["no_proxy"] = f"{_HOST},{os.environ.get('no_proxy', '')}"


def get_server_environment(scratch_directory: str) -> dict[str, str]:
    """Return the environment of the servers. Call `isolate_environment` first."""
    return {
        **os.environ,
        **ray_compat.JOB_ENVIRONMENT,
        **ray_compat.NO_DRAIN_ENVIRONMENT,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # a job's `python` is this one
        "RAY_TMPDIR": scratch_directory,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }


def _build_command(module_name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module_name, *arguments]


def _find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:  # all stay bound until the end, so the ports are distinct
        listeners = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
