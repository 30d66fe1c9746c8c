# `kubectl apply -k cluster/kuberay` runs one job on a cluster of its own. See docs/cluster.md.
# Replace MY_PROJECT and MY_BUCKET in these files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feeds
resources:
  - access.yaml
  - rayjob.yaml
