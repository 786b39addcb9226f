"""solve_ivp. `api` makes a `System` of the user's function, which `solution` integrates."""
