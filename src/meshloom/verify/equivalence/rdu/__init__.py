"""Reads a nest of cells back from an RDU design, and checks how it is placed, timed and cut into tiles."""
