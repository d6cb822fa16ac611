"""Maps a loop nest, a product or a dataflow graph onto a CGRA."""

from meshloom.mapping.cgra.mapper import map_loop

__all__ = ["map_loop"]
