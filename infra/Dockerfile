# One image for Ray's head, its workers and MLflow. From the repository's root:
#
#     docker build -f infra/Dockerfile -t yolo-ray .
#
# torch's wheels bring CUDA, so a GPU host needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-trixie

# g++ is for Triton and torch.compile, wget for KubeRay's probes, and ssh and rsync for Ray's cluster launcher.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash ray

# The dependencies are several GB, so they get a layer that a change to the source does not rebuild.
WORKDIR /app
COPY pyproject.toml .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt "psycopg2-binary>=2.9,<3"
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[timm]"

# Without an empty URL, `ray start` reports that reporting is off. A stopped job needs time to close its MLflow run.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" MLFLOW_DISABLE_TELEMETRY=true RAY_JOB_STOP_WAIT_TIME_S=30
USER 1000
WORKDIR /home/ray
CMD ["yolo-ray", "--help"]
