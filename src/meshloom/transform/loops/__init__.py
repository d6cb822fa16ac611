"""Loop transformations: each gives a function that computes the same, and the mapper's model chooses among them."""
