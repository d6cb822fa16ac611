"""NumPy's functions in a kernel. Importing this package fills `site.FUNCTIONS`."""

from meshloom.frontend.python.numpy_calls import creation, products, reductions, shapes, ufuncs

__all__ = ["creation", "products", "reductions", "shapes", "ufuncs"]
