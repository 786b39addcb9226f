"""Numerical derivatives with an estimate of their error. This package needs NumPy alone."""
