def saxpy(a: float, x, y):
    """y = a x + y, in place."""
    for i in range(len(x)):
        y[i] = a * x[i] + y[i]
