"""From a function to a nest of cells without branches, for any family."""
