"""What release 0.2 pickled. It named each class and function by the module that defined it."""

# For each public package: an old module inside it and a name there, and what stands for that.
NAMES = {
    "torchferry": {
        "_allow_numpy:allow_numpy": "torchferry:allow_numpy",
        "_api:collate": "torchferry:collate",
        "_api:tensor": "torchferry:tensor",
        "_api:to_numpy": "torchferry:to_numpy",
        "_api:to_torch": "torchferry:to_torch",
        "_numpy_function:NumpyFunction": "torchferry.stored:NumpyFunction",
        "_numpy_function:numpy_function": "torchferry:numpy_function",
        "_op.api:NumpyOp": "torchferry.stored:NumpyOp",
        "_op.api:_Method": "torchferry.stored:NumpyMethod",
        "_op.api:numpy_op": "torchferry:numpy_op",
        "_op.debug:debug_callback": "torchferry:debug_callback",
        "_op.signature:Signature": "torchferry.stored:Signature",
        "_rules.padding:Pad": "torchferry:Pad",
    },
    "torchferry.data": {
        "_batches:concat": "torchferry.data:concat",
        "_batches:uncollate": "torchferry.data:uncollate",
        "_pickling:_map_array": "torchferry.data.stored:map_array",
        "_rows:Rows": "torchferry.data:Rows",
        "_to_arrow:to_arrow": "torchferry.data:to_arrow",
    },
    "torchferry.pymc": {
        "_log_density:LogDensity": "torchferry.pymc:LogDensity",
        "_log_density:_load": "torchferry.pymc.stored:load_log_density",
    },
    "torchferry.pytensor": {
        "_inputs:AcceptsTensors": "torchferry.pytensor.stored:AcceptsTensors",
        "_linker:TorchLinker": "torchferry.pytensor:TorchLinker",
        "_linker:fallbacks": "torchferry.pytensor:fallbacks",
        "_linker:mode": "torchferry.pytensor:mode",
        "_own_gradients:OwnGradient": "torchferry.pytensor.stored:OwnGradient",
        "_registry:Kernel": "torchferry.pytensor:Kernel",
        "_registry:register_lowering": "torchferry.pytensor:register_lowering",
        "_scan_buffers:ScanBuffer": "torchferry.pytensor.stored:ScanBuffer",
        "_torch_call:Placeholder": "torchferry.pytensor.stored:Placeholder",
        "_torch_call:TorchCall": "torchferry.pytensor.stored:TorchCall",
        "_torch_op:TorchOp": "torchferry.pytensor.stored:TorchOp",
        "_transforms:Batch": "torchferry.pytensor.stored:Batch",
        "_transforms:Pullback": "torchferry.pytensor.stored:Pullback",
        "_wrap_torch:wrap_torch": "torchferry.pytensor:wrap_torch",
    },
    "torchferry.ray": {
        "_batch:Converter": "torchferry.ray.stored:Converter",
        "_collate:Collate": "torchferry.ray:Collate",
        "_iterate:iter_torch_batches": "torchferry.ray:iter_torch_batches",
        "_map:map_batches": "torchferry.ray:map_batches",
    },
    "torchferry.scipy": {
        "_minimize:minimize": "torchferry.scipy:minimize",
        "_objective:Objective": "torchferry.scipy:Objective",
        "_root:root": "torchferry.scipy:root",
        "_spsolve:spsolve": "torchferry.scipy:spsolve",
    },
}
