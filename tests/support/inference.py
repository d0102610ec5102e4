"""Helpers for the tests of prediction and serving."""

import contextlib
import os
import signal
import subprocess
import sys

from pipelines.config.inference import PredictConfig
from pipelines.predict import predict
from tests.support import servers


def run_predict(model, source, out, precision="fp32", **settings):
    """The default is fp32, because in 16 bits the rounding depends on the shape of the batch."""
    return predict(PredictConfig(model=model, source=source, out=out, precision=precision, **settings))


@contextlib.contextmanager
def run_mlflow_server(*arguments, **popen_options):
    """Run `mlflow ARGUMENTS` on a free loopback port, and yield its URL."""
    port = servers.find_free_port()
    command = [sys.executable, "-m", "mlflow", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, start_new_session=True, **popen_options) as server:
        try:
            servers.wait_until(lambda: server.poll() is not None or servers.is_port_open(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
