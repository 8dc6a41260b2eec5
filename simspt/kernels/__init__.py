"""Every compiled function, over flat arrays. No other package imports numba."""
