# Ray, MLflow on PostgreSQL, and S3, on one Docker host. Ports are published on loopback only.
# docs/cluster.md shows how to make infra/.env and submit a job.
name: yolo-ray

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: yolo-ray
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in infra/.env}

x-s3: &s3
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-image: &image
  build:
    context: ..
    dockerfile: infra/Dockerfile

x-ray: &ray
  <<: *image
  shm_size: 8gb # holds Ray's object store; Docker's default is 64 MB
  environment:
    <<: *s3
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}
    MLFLOW_TRACKING_URI: http://mlflow:5000

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 10s
  retries: 30

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *healthcheck
      test: pg_isready --host 127.0.0.1 --username mlflow

  s3: # creates a bucket at its first upload
    image: chrislusf/seaweedfs:4.18
    command: server -s3 -dir=/data -volume.max=0 -master.volumeSizeLimitMB=1024
    environment: *credentials
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *healthcheck
      test: wget -q -O /dev/null http://s3:8333/healthz

  mlflow:
    <<: *image
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://yolo-ray/mlflow
    environment:
      <<: *s3
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }
    healthcheck:
      <<: *healthcheck
      test: wget -q -O /dev/null http://127.0.0.1:5000/health

  ray-head:
    <<: *ray
    command: ray start --head --block --num-cpus=0 --dashboard-host=0.0.0.0
    ports: ["127.0.0.1:8265:8265"]
    volumes:
      # Under its own path, so that a directory in ./data has one name here and in a job.
      - type: bind
        source: ${PWD}/data
        target: ${PWD}/data
        read_only: true
    depends_on:
      mlflow: { condition: service_healthy }
    healthcheck:
      <<: *healthcheck
      test: wget -q -O /dev/null http://127.0.0.1:8265/api/gcs_healthz

  ray-worker:
    <<: *ray
    command: ray start --address=ray-head:6379 --block
    # gpus: all
    stop_grace_period: 40s # Ray drains for 30 seconds, in which a run saves a checkpoint
    depends_on:
      ray-head: { condition: service_healthy }

volumes:
  postgres:
  s3:
