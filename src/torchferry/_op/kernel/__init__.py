"""The work on arrays: the function, its state, NumPy rules and finite differences."""
