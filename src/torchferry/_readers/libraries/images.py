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
# The last dimension and the dtype for each mode that Pillow stores as NumPy has it, but for a
# spare byte after three bands. These leave through the Arrow C interface, faster than by tobytes.
_EXPORTED: dict[str, tuple[tuple[int, ...], type]] = {
    **dict.fromkeys(["L", "P"], ((), np.uint8)),
    **dict.fromkeys(["RGB", "YCbCr", "HSV"], ((3,), np.uint8)),
    **dict.fromkeys(["RGBA", "CMYK"], ((4,), np.uint8)),
    "I": ((), np.int32),
    "F": ((), np.float32),
}


def owns(cls: type) -> bool:
    """Whether `cls` is a PIL image."""
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(cls, module.Image)


def pixels_of(x: Any) -> np.ndarray | None:
    """A new array with the pixels of `x`, if it is an image that Pillow exports. Else None."""
    if not owns(type(x)):
        return None
    x.load()  # which can change the mode and the size
    if x.mode not in _EXPORTED or not hasattr(x, "__arrow_c_array__") or 0 in x.size:
        return None
    # The export ignores the row order of memory that Pillow borrows, and padding between rows.
    if x.readonly or sys.modules["PIL.Image"].core.get_alignment() != 1:
        return None
    try:
        _, export = x.__arrow_c_array__()
    except ValueError:  # a large image lies in several blocks of memory
        return None
    bands, dtype = _EXPORTED[x.mode]
    pixels = np.empty((*x.size[::-1], *bands), dtype)
    return pixels if native.copy_pixels(export, pixels) else None


def read(image: Any, options: Options) -> Dense:
    """The pixels of `image`, as ``np.asarray`` has them: height, width and then any bands."""
    may_be_cast = options.dtype is not None or options.casts
    if not may_be_cast and (pixels := pixels_of(image)) is not None:
        return fresh(pixels, _REASON)
    image.load()
    width, height = image.size
    mode = sys.modules["PIL.ImageMode"].getmode(image.mode)
    bands = len(mode.bands)
    dtype = np.dtype(mode.typestr)

    def blocks() -> Iterator[Block]:
        # Band by band, a cast needs no second copy of the image.
        step = max(1, _BAND_BYTES // max(1, width * bands * dtype.itemsize))
        for span in spans(height if width else 0, step):
            part = image if step >= height else image.crop((0, span.start, width, span.stop))
            if (band := pixels_of(part)) is not None:
                yield Block(band)
            elif image.mode == "1":  # true is the byte 255, which torch would count as 255
                yield Block(np.frombuffer(part.tobytes("raw", "L"), np.uint8) != 0)
            else:
                yield Block(np.frombuffer(part.tobytes(), dtype))

    shape = (height, width) if bands == 1 else (height, width, bands)
    return in_blocks(shape, dtype.newbyteorder("="), _REASON, blocks)
