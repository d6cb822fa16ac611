"""The reference evaluators: what a workload means. The simulator shares none of their arithmetic."""
