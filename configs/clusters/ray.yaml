# A Ray cluster that is already running, with graft installed on every node.
# Keep its Jobs API private, and reach it through a tunnel: ssh -N -L 8265:127.0.0.1:8265 HEAD
backend: ray
address: http://127.0.0.1:8265
python: python  # the interpreter on the head node
