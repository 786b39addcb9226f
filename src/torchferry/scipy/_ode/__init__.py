"""solve_ivp. `initial_value` makes `Dynamics` of the function, which `integrate` hands to SciPy."""
