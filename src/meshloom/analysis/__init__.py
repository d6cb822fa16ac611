"""What the compiler knows of a function: the ranges of its integers, its dependences and its trip counts."""
