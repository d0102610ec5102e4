"""Reduction of 16-bit pixels to the 8 bits that the networks take."""

from typing import Literal

import cv2
import numpy as np

SixteenBitRule = Literal["stretch", "high-byte"]
"""`stretch` expands a narrow range of values, as in 12-bit and thermal images. `high-byte` never does."""

MIN_WIDE_RANGE = 2**15
"""Values that span at least this range are not stretched."""
_WIDENING_FACTOR = 257  # 8-bit values are widened to 16 bits by repeating the byte


def reduce_to_8_bits(pixels: np.ndarray, rule: SixteenBitRule) -> np.ndarray:
    """Map (height, width) or (height, width, 3) uint16 pixels to uint8. All channels share one mapping."""
    pixels = np.ascontiguousarray(pixels, np.uint16)  # OpenCV needs the native byte order
    if rule == "stretch" and (pixels % _WIDENING_FACTOR).any():
        low, high = _measure_value_range(pixels)
        if 0 < high - low < MIN_WIDE_RANGE:
            lookup_table = np.interp(np.arange(2**16), (low, high), (0, 255)).round().astype(np.uint8)
            return lookup_table[pixels]
    return (pixels >> 8).astype(np.uint8)


def _measure_value_range(pixels: np.ndarray) -> tuple[int, int]:
    """Return the minimum and maximum without isolated dead or hot pixels, unless nothing else varies."""
    filtered_pixels = cv2.medianBlur(pixels, 3)
    values = filtered_pixels if np.ptp(filtered_pixels) else pixels
    return int(values.min()), int(values.max())
