"""From a workload and a target to a design."""
