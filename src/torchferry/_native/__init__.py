"""The C core. `torchferry._wiring` hands it the Python objects that it calls."""
