"""Readers for users' images, trimaps and flow fields."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

_UNKNOWN_FLOW = 1e9


def read_image(
    path: str | os.PathLike[str], channels: int = 3
) -> Float[np.ndarray, "channels h w"]:
    """A grey or RGB image between 0 and 1, upright, whatever mode it was saved in."""
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, got {channels}.")
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode in ("I", "F"):
        raise ValueError(
            f"{path} has 32-bit pixels, whose full scale is unknown. Scale it yourself."
        )
    if image.mode.startswith("I;16"):  # Pillow's `convert` would clip these to 8 bits.
        return np.asarray(image, np.float32)[None].repeat(channels, 0) / np.float32(65535)
    pixels = np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
    return np.moveaxis(pixels, -1, 0) / np.float32(255)


def read_trimap(path: str | os.PathLike[str]) -> Float[np.ndarray, "1 h w"]:
    """0 for background, 1 for foreground and 0.5 for unknown, from a palette, grey or RGB file."""
    grey = read_image(path, 1)
    if 0 < grey.max() < 0.05:
        raise ValueError(
            f"{path} holds class numbers, whose meaning differs between data sets. Save background "
            "as 0, unknown as 128 and foreground as 255."
        )
    return np.where(grey <= 0.05, 0, np.where(grey >= 0.95, 1, 0.5)).astype(np.float32)


def read_flow(path: str | os.PathLike[str]) -> Float[np.ndarray, "2 h w"]:
    """A Middlebury `.flo` file: rightward then downward motion in pixels, and NaN where unknown."""
    stored = Path(path).read_bytes()
    if stored[:4] != b"PIEH" or len(stored) < 12:
        raise ValueError(f"{path} is not a .flo file: those begin with PIEH.")
    width, height = np.frombuffer(stored, "<i4", 2, 4).tolist()
    if min(width, height) < 1 or len(stored) != 12 + 8 * width * height:
        raise ValueError(
            f"{path} has {len(stored)} bytes, which is not {width} x {height} vectors."
        )
    flow = np.frombuffer(stored, "<f4", offset=12).reshape(height, width, 2).transpose(2, 0, 1)
    return np.where((np.abs(flow) < _UNKNOWN_FLOW).all(0), flow, np.float32(np.nan))
