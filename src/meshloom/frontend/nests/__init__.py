"""Layers that are not products, as functions of affine loop nests."""
