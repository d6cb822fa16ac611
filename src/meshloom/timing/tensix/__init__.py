"""The analytical model of a Tensix design."""
