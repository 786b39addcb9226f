"""minimize and Objective: torch functions as the flat float64 callables that SciPy takes."""
