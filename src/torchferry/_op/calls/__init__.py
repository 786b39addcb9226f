"""What is called: an op's definition, one call of it, its outputs, and its key in a graph."""
