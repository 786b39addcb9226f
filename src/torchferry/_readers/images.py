"""Reader of PIL images."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchferry._native import core as native
from torchferry._readers.source import Block, Dense, fresh, in_blocks, spans
from torchferry._rules.options import Options

_BAND_BYTES = 256 << 10
_REASON = "is a PIL image"
# The modes that Pillow stores as NumPy has them, but for a spare byte after three bands.
_EXPORTED_MODES = frozenset({"L", "P", "I", "F", "RGB", "RGBA", "CMYK", "YCbCr", "HSV"})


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
    shape = (height, width) if bands == 1 else (height, width, bands)
    may_be_cast = options.dtype is not None or options.casts
    if not may_be_cast and (pixels := _exported(image, shape, dtype)) is not None:
        return fresh(pixels, _REASON)

    def blocks() -> Iterator[Block]:
        # Band by band, a cast needs no second copy of the image.
        step = max(1, _BAND_BYTES // max(1, width * bands * dtype.itemsize))
        for span in spans(height if width else 0, step):
            part = image if step >= height else image.crop((0, span.start, width, span.stop))
            if (band := _exported(part, (part.height, *shape[1:]), dtype)) is not None:
                yield Block(band)
            elif image.mode == "1":  # true is the byte 255, which torch would count as 255
                yield Block(np.frombuffer(part.tobytes("raw", "L"), np.uint8) != 0)
            else:
                yield Block(np.frombuffer(part.tobytes(), dtype))

    return in_blocks(shape, dtype.newbyteorder("="), _REASON, blocks)


def _exported(image: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray | None:
    """A copy of the pixels through the Arrow C interface, which is faster than tobytes, or None."""
    if image.mode not in _EXPORTED_MODES or 0 in shape or not hasattr(image, "__arrow_c_array__"):
        return None
    # The export ignores the row order of memory that Pillow borrows, and padding between rows.
    if image.readonly or sys.modules["PIL.Image"].core.get_alignment() != 1:
        return None
    try:
        _, export = image.__arrow_c_array__()
    except ValueError:  # a large image lies in several blocks of memory
        return None
    pixels = np.empty(shape, dtype)
    return pixels if native.copy_pixels(export, pixels) else None
