"""Runs jobs on Ray: the controller and driver, the supervised workers, and the cluster back ends."""
