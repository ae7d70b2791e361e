# A whole TPU Research Cloud grant. Copy the lines from your own email: anything else is billed. See docs/walk-grant.md.
#   graft run recipe.yaml -o gs://my-bucket/run --cluster tpu-grant.yaml
backend: tpu
project: my-project
grant:  # a job uses the lines in its bucket's region
  - {zone: europe-west4-a, type: v6e, chips: 64, spot: true}
  - {zone: europe-west4-b, type: v5e, chips: 64, spot: true}
  - {zone: us-central1-a, type: v5e, chips: 64, spot: true}
  - {zone: us-central2-b, type: v4, chips: 32, spot: true}
  - {zone: us-central2-b, type: v4, chips: 32, spot: false}
  - {zone: us-east1-d, type: v6e, chips: 64, spot: true}
# deadline: 2027-02-01T00:00Z  # when the grant ends
# notify: 'mail -s "graft $GRAFT_EVENT" me@example.org'
controller: local  # or ssh://host: a small machine that stays on
