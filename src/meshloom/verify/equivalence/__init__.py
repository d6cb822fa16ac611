"""Proves that a design computes its function."""
