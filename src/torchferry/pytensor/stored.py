"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry.pytensor._function.arguments import AcceptsTensors
from torchferry.pytensor._graph.own_gradients import OwnGradient
from torchferry.pytensor._graph.scan_buffers import ScanBuffer
from torchferry.pytensor._program.transforms import Batch, Pullback
from torchferry.pytensor._wrap.call import Placeholder, TorchCall
from torchferry.pytensor._wrap.op import TorchOp

__all__ = [
    "AcceptsTensors",
    "Batch",
    "OwnGradient",
    "Placeholder",
    "Pullback",
    "ScanBuffer",
    "TorchCall",
    "TorchOp",
]
