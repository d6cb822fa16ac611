"""Placement and routing."""
