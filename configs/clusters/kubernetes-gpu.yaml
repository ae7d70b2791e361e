# GPU nodes of a Kubernetes cluster that runs the KubeRay operator. graft uses kubectl's current context:
#   graft train train.yaml gs://my-bucket/out --cluster kubernetes-gpu.yaml
backend: kubernetes
namespace: default
nodes: 2
gpus_per_node: 8
# gpu: h100                  # their kind, so that a job that would not fit is refused before it is queued
cpus_per_node: 64
memory: 512GiB
# service_account: trainer   # one that may write to the bucket
# node_selector: {cloud.google.com/gke-accelerator: nvidia-h100-80gb}
# volumes: {/mnt/shared: my-claim}
# pod_patch: {spec: {hostNetwork: true}}   # whatever your cluster needs for a fast network between nodes
