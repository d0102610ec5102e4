"""A client of Ray's Jobs API. Ray is imported inside the functions, because it reads its token only once."""

import asyncio
import sys
import time
from typing import TYPE_CHECKING

from pipelines.runtime.environment import override_environment
from yolo_core.errors import RunError, UserError

if TYPE_CHECKING:
    from ray.job_submission import JobDetails, JobSubmissionClient

_POLL_INTERVAL_SECONDS = 0.5


def create_client(address: str) -> "JobSubmissionClient":
    """Return a client that has made an authenticated request to `address`."""
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    try:
        with override_environment({"RAY_API_SERVER_ADDRESS": address}):  # takes precedence over the argument
            client = JobSubmissionClient()
        client.list_jobs()  # the first request that requires the token
    except AuthenticationError:
        raise UserError(
            f"{address} requires a token: set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head.\n"
            "For a cluster without authentication, set RAY_AUTH_MODE=disabled."
        ) from None
    except (OSError, RuntimeError, ValueError):
        raise UserError(
            f"Ray is unreachable at {address}; set RAY_ADDRESS to its dashboard, as in http://HOST:8265"
        ) from None
    return client


def follow_job(client: "JobSubmissionClient", job_id: str) -> "JobDetails":
    """Copy the job's log to stderr until the job ends, and return its final state."""
    from aiohttp import ClientError

    async def copy_log() -> None:
        async for lines in client.tail_job_logs(job_id):
            print(lines, end="", file=sys.stderr, flush=True)

    try:
        asyncio.run(copy_log())
        return _wait_for_job(client, job_id)
    except (OSError, RuntimeError, ClientError):
        raise RunError(
            f"lost the connection to job {job_id}, which may still be running: ray job logs -f {job_id}"
        ) from None


def stop_jobs(client: "JobSubmissionClient", *job_ids: str) -> None:
    """Stop the running jobs among `job_ids`, or all running jobs if none is given, and wait for them to end."""
    running_job_ids = [job.submission_id for job in client.list_jobs() if not job.status.is_terminal()]
    for job_id in running_job_ids:
        if job_id and (job_id in job_ids or not job_ids):
            client.stop_job(job_id)
            _wait_for_job(client, job_id)


def _wait_for_job(client: "JobSubmissionClient", job_id: str) -> "JobDetails":
    while not (job := client.get_job_info(job_id)).status.is_terminal():
        time.sleep(_POLL_INTERVAL_SECONDS)
    return job
