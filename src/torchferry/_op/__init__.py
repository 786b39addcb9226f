"""NumPy functions as dispatcher ops.

`arguments` and `debug` turn a Python call into a `call.Call` and a flat list of tensors.
`dispatch` takes those through torch's transforms, with `rules` for derivatives, and
`kernel` runs the function at the bottom.
"""
