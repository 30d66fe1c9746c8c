apiVersion: v1
kind: Namespace
metadata:
  name: feeds
---
# Workload identity: the bucket grants its role to this account, so no pod holds a key.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: feeds-worker
---
# The head has its own, as KubeRay lets the head's account add and remove pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: feeds-head
---
# Only the job's own pods and the KubeRay operator reach Ray's ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: feeds
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
