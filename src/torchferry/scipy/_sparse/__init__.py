"""spsolve: sparse linear systems."""
