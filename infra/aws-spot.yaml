# Ray's cluster launcher on AWS: an on-demand head, and up to two spot nodes of four GPUs while a job needs them.
# Replace REGISTRY, MLFLOW_HOST and AMI_ID. docs/cluster.md lists the instance profiles' permissions and the commands.
cluster_name: yolo-ray
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # one zone: gradients between zones are slower, and billed
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker: # the launcher sizes /dev/shm for Ray's object store
  image: REGISTRY/yolo-ray:0.1.0
  container_name: yolo-ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env MLFLOW_TRACKING_URI=http://MLFLOW_HOST:5000
    - --env AWS_DEFAULT_REGION=us-west-2
  worker_run_options:
    - --gpus all

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # it runs the driver alone
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_ID # Ubuntu with Docker and an NVIDIA driver for CUDA 13, such as a Deep Learning Base AMI
      IamInstanceProfile: { Name: yolo-ray-head }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3 } }
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {} # read from the instance type
    node_config:
      InstanceType: g6.12xlarge
      InstanceMarketOptions: { MarketType: spot }
      ImageId: AMI_ID
      IamInstanceProfile: { Name: yolo-ray-worker }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3 } }

# The image holds everything; Ray's default commands would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # Ray does not watch for spot notices. This turns one into a drain, on which a run saves a checkpoint.
  # The sleep lets it detach before the launcher disconnects.
  - >-
    RAY_ADDRESS=$RAY_HEAD_IP:6379 setsid --fork nohup sh -c
    'python /app/infra/wait_for_spot_notice.py http://169.254.169.254 &&
    ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 100'
    > /tmp/spot-notice.log 2>&1 < /dev/null; sleep 1
