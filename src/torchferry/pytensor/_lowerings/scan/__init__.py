"""Scan: a loop in Python, the same loop in C, and its stand-in in compiled code."""
