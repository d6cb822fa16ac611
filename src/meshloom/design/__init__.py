"""The Design: a placed and routed program, the same type for every family."""
