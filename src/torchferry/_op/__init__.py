"""NumPy functions as dispatcher ops.

`api` and `debug` take a Python call, or `traced` does under Dynamo. `arguments` splits it into a
flat list of tensors and a `Call`, which `calls` describes. `dispatcher` takes those through
torch's transforms, `autodiff` attaches the derivatives, and `kernel` runs the function on arrays.
"""
