"""Reader of PIL images."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry._readers.source import Block, Dense, in_blocks, spans
from torchferry._rules.options import Options

_BAND_BYTES = 256 << 10


def owns(cls: type) -> bool:
    """Whether `cls` is a PIL image."""
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(cls, module.Image)


def read(image: Any, options: Options) -> Dense:
    """The pixels of `image`, as ``np.asarray`` has them: height, width and then any bands."""
    image.load()  # which can change the mode and the size
    width, height = image.size
    mode = sys.modules["PIL.ImageMode"].getmode(image.mode)
    bands = len(mode.bands)
    dtype = np.dtype(mode.typestr)

    def blocks() -> Iterator[Block]:
        # PIL has no view of its pixels. Band by band, there is no second copy of the image.
        step = max(1, _BAND_BYTES // max(1, width * bands * dtype.itemsize))
        for span in spans(height if width else 0, step):
            part = image if step >= height else image.crop((0, span.start, width, span.stop))
            if image.mode == "1":  # true is the byte 255, which torch would count as 255
                yield Block(np.frombuffer(part.tobytes("raw", "L"), np.uint8) != 0)
            else:
                yield Block(np.frombuffer(part.tobytes(), dtype))

    shape = (height, width) if bands == 1 else (height, width, bands)
    return in_blocks(shape, dtype.newbyteorder("="), "is a PIL image", blocks)
