"""NumPy functions as dispatcher ops.

`arguments` turns a Python call into a `call.Call` and a flat list of tensors. `dispatch` takes
those through torch's transforms, with `autodiff` for derivatives and `batching` for vmap.
`kernel` runs the function at the bottom. `stored` has what graphs and pickles hold.
"""
