"""Mapping loops onto a CGRA."""
