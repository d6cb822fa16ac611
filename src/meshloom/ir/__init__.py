"""Workloads, number formats and the operation table."""
