"""root: systems of nonlinear equations."""
