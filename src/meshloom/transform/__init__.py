"""Transformations of graphs and functions. Each is logged in the design, where `verify.rewrites` checks it."""
