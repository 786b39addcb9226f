"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry.pytensor._inputs import AcceptsTensors
from torchferry.pytensor._own_gradients import OwnGradient
from torchferry.pytensor._scan_buffers import ScanBuffer
from torchferry.pytensor._torch_call import Placeholder, TorchCall
from torchferry.pytensor._torch_op import TorchOp
from torchferry.pytensor._transforms import Batch, Pullback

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
