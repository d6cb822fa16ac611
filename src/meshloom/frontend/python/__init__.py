"""Python kernels, read through `ast` and never executed."""
