apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tabular
spec:
  entrypoint: >-
    python /home/ray/app/jobs/tabular.py --gpu --workers 1:8 --storage gs://MY_BUCKET/runs
  backoffLimit: 2  # if the head is lost, a new cluster resumes from the latest checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # the one that knows labels
      idleTimeoutSeconds: 300

    # Runs the job's driver and the dealers. With no CPUs to offer, it runs no tasks.
    headGroupSpec:
      serviceType: ClusterIP
      labels: {feeds/role: head}
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          serviceAccountName: feeds-head
          restartPolicy: Never
          nodeSelector: {cloud.google.com/gke-nodepool: default-pool}
          containers:
            - name: ray
              image: us-central1-docker.pkg.dev/MY_PROJECT/feeds/feeds:2.61.0
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: spill, mountPath: /tmp/ray}]
          volumes: [{name: spill, emptyDir: {}}]

    workerGroupSpecs:
      # Reads and preprocesses. Losing one costs only the pools that it held.
      - groupName: data
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        labels: {feeds/role: data}
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: feeds-worker
            restartPolicy: Never
            nodeSelector:
              cloud.google.com/gke-nodepool: data
              cloud.google.com/gke-spot: "true"
            containers:
              - name: ray
                image: us-central1-docker.pkg.dev/MY_PROJECT/feeds/feeds:2.61.0
                resources:
                  requests: {cpu: "15", memory: 52Gi, ephemeral-storage: 60Gi}
                  limits: {cpu: "15", memory: 52Gi}
                volumeMounts: [{name: spill, mountPath: /tmp/ray}]
            volumes: [{name: spill, emptyDir: {}}]

      # Only trains.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        labels: {feeds/role: train}
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: feeds-worker
            restartPolicy: Never
            nodeSelector: {cloud.google.com/gke-nodepool: gpu}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: us-central1-docker.pkg.dev/MY_PROJECT/feeds/feeds:2.61.0
                resources:
                  requests: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1", ephemeral-storage: 60Gi}
                  limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: [{name: spill, mountPath: /tmp/ray}]
            volumes: [{name: spill, emptyDir: {}}]
