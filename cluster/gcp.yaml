# An autoscaling cluster on Compute Engine, for `ray up`. See docs/cluster.md.
# Replace MY_PROJECT with your project's id.
cluster_name: feeds
max_workers: 24
idle_timeout_minutes: 5
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the nodes

provider:
  type: gcp
  project_id: MY_PROJECT
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

docker:
  image: us-central1-docker.pkg.dev/MY_PROJECT/feeds/feeds:2.61.0  # built from cluster/Dockerfile
  container_name: feeds
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  # Runs the job's driver and the dealers. With no CPUs to offer, it runs no tasks.
  head:
    resources: {CPU: 0, memory: 17179869184}
    labels: {feeds/role: head}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        # Ray spills to the boot disk, under /tmp/ray.
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
      networkInterfaces: &network
        - subnetwork: projects/MY_PROJECT/regions/us-central1/subnetworks/feeds
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      serviceAccounts:
        - email: feeds-head@MY_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]

  # Reads and preprocesses. Losing one costs only the pools that it held.
  data:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, memory: 42949672960}
    labels: {feeds/role: data}
    node_config:
      machineType: n2-standard-16
      scheduling: &spot
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      disks: *disks
      networkInterfaces: *network
      serviceAccounts: &worker_account
        - email: feeds-worker@MY_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]

  # Only trains. A g2-standard-8 comes with one L4.
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, memory: 21474836480}
    labels: {feeds/role: train}
    node_config:
      machineType: g2-standard-8
      scheduling: *spot  # for on-demand GPUs: {onHostMaintenance: TERMINATE}
      disks: *disks
      networkInterfaces: *network
      serviceAccounts: *worker_account

# Each runs in a new login, so the later ones are in the docker group.
initialization_commands:
  - >-
    command -v docker || (sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install -y docker.io nvidia-container-toolkit &&
    sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker)
  - sudo usermod -aG docker "$USER"
  - gcloud auth configure-docker us-central1-docker.pkg.dev --quiet

# The image has everything. Left out, these would be Ray's defaults, which install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard is on loopback: reach it through `ray dashboard`, which opens an SSH tunnel.
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
