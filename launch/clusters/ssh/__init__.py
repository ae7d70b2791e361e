"""`backend: ssh`, and what `backend: tpu` shares with it: a Ray cluster on machines that answer SSH."""
