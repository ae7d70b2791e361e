# GPU or TPU machines that are already running. Keys: docs/ssh.md.
#   graft run recipe.yaml -o s3://my-bucket/run --cluster ssh.yaml
backend: ssh
hosts:  # [user@]host[:port], or names from ~/.ssh/config; the first is Ray's head node
  - gpu-1
  - gpu-2
user: ubuntu
controller: local  # or ssh://host: a small machine that stays on
