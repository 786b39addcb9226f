"""Conversion of array leaves between torch and NumPy."""
