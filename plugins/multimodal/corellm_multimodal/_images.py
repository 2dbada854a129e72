"""Turns a file, an image or an array into the RGB picture that a person would see."""

import io
import threading
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

# Pillow has other readers too, of which one starts Ghostscript.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
# Pillow reads a file when its image is first used, and garbles it if two threads do so at once.
# An image's address picks its lock, so that others can be read meanwhile.
_LOCKS = [threading.Lock() for _ in range(61)]


def check_size(width: int, height: int, most_pixels: int) -> None:
    if not 0 < width * height <= most_pixels:
        raise ValueError(f"it has {width} x {height} pixels, and max_image_pixels is {most_pixels}")


def read_image(source: Any, most_pixels: int) -> Image.Image:
    """An animation gives its first frame."""
    try:
        image = _opened(source)
        check_size(*image.size, most_pixels)  # Only a file's header has been read so far.
        with _LOCKS[id(image) % len(_LOCKS)]:
            upright = ImageOps.exif_transpose(image)  # This is a copy.
        return _as_rgb(upright)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it cannot be decoded ({error})") from error


def _opened(source: Any) -> Image.Image:
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if isinstance(source, Image.Image):
        return source
    array = source.numpy(force=True) if isinstance(source, torch.Tensor) else source
    if not isinstance(array, np.ndarray) or array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise ValueError(
            "it must be a PIL image, an array of uint8 pixels, a file's bytes or a URL"
        )
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)  # The channels came first.
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        raise ValueError("its array has no axis of 1, 3 or 4 channels")
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown. Convert it to 8 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, and so make nearly all white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
