"""From a PyTensor graph to a program."""
