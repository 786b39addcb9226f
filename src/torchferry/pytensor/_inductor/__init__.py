"""Compiling steps with Inductor, and replaying its kernels."""
