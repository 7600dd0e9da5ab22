"""Testing staged images on Kubernetes: one Job for each cell and target, placed by the cluster's own scheduler."""
