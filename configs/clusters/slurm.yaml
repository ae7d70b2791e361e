# A Slurm cluster. Run graft on a login node, from an environment that the nodes see at the same path:
#   graft train train.yaml /scratch/me/out --cluster slurm.yaml
backend: slurm
partition: gpu
nodes: 2
gpus_per_node: 8
# gpu: h100         # their kind, so that a job that would not fit is refused before it is queued
time: "12:00:00"    # the limit of each Slurm job; graft saves before it, and requeues
save_seconds: 300   # how long before the limit to save
# account: my-lab
# options: {qos: long, constraint: h100}   # any other of sbatch's long options
# setup: export NCCL_SOCKET_IFNAME=ib0     # shell lines that run first
