"""A compiler for spatial dataflow chips."""
