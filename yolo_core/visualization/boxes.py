"""Drawing of boxes on images. Every image here is (height, width, 3) uint8 RGB."""

import colorsys
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolo_core.images import Letterbox, resize_image
from yolo_core.structures import Detections, GroundTruth

type Color = tuple[int, int, int]

_WHITE = (255, 255, 255)
_HUE_STEP = 0.618034  # the golden ratio keeps the hues of consecutive labels far apart
_CAPTION_HEIGHT = 26
_CAPTION_FONT_SIZE = 18


def get_label_color(label: int) -> Color:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * _HUE_STEP) % 1, 0.75, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(image: np.ndarray, boxes: GroundTruth | Detections, classes: Sequence[str]) -> np.ndarray:
    """Return a copy of `image` with each box, its class name and any score. `boxes` are in pixels of `image`."""
    output_image = Image.fromarray(image)
    drawing = ImageDraw.Draw(output_image)
    line_width = max(1, round(max(output_image.size) / 400))
    font_size = max(11, max(output_image.size) // 55)
    captions = []
    for index in reversed(range(len(boxes.boxes))):  # the highest score is drawn last, on top
        x1, y1, x2, y2 = (round(value) for value in boxes.boxes[index].tolist())
        label = int(boxes.labels[index])
        color = get_label_color(label)
        drawing.rectangle((x1, y1, x2, y2), outline=color, width=line_width)
        text = f"{classes[label]} {boxes.scores[index]:.2f}" if isinstance(boxes, Detections) else classes[label]
        caption = _render_text(text, color, font_size)
        position = min(x1, output_image.width - caption.width), max(y1 - caption.height, 0)
        captions.append((caption, position))
    for caption, position in captions:  # after all rectangles, so that no line crosses a caption
        output_image.paste(caption, position)
    return np.asarray(output_image)


def draw_comparison(
    image: np.ndarray,
    original_size: Sequence[int],
    ground_truth: GroundTruth,
    detections: Detections,
    classes: Sequence[str],
    max_side: int = 800,
) -> np.ndarray:
    """Draw the ground truth and the detections side by side, each resized to a longer side of `max_side`.

    Boxes are in pixels of the original image, whose (width, height) is `original_size`. `image` may be downscaled.
    """
    scale = max_side / max(original_size)
    width, height = (max(1, round(side * scale)) for side in original_size)
    resized_image = resize_image(image, width, height)
    panels = []
    for title, boxes in (("ground truth", ground_truth), ("detections", detections)):
        header = Image.new("RGB", (width, _CAPTION_HEIGHT), _WHITE)
        header.paste(_render_text(title, _WHITE, _CAPTION_FONT_SIZE))
        scaled_boxes = replace(boxes, boxes=boxes.boxes * scale)
        panel = np.vstack([np.asarray(header), draw_boxes(resized_image, scaled_boxes, classes)])
        panels.append(np.pad(panel, ((0, 4), (4, 4), (0, 0)), constant_values=255))
    return np.hstack(panels)


def make_image_grid(images: Sequence[np.ndarray], column_count: int, tile_size: int = 416) -> np.ndarray:
    """Arrange `images` in rows, each letterboxed to a square of `tile_size` with a white border."""
    tiles = [Letterbox.fit(image.shape[1], image.shape[0], tile_size, square=True).paint(image) for image in images]
    blank_tile_count = -len(tiles) % column_count
    tiles += [np.full_like(tiles[0], 255)] * blank_tile_count
    bordered_tiles = [np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=255) for tile in tiles]
    return np.vstack([np.hstack(row) for row in itertools.batched(bordered_tiles, column_count)])


@functools.lru_cache(maxsize=4096)
def _render_text(text: str, background_color: Color, font_size: int) -> Image.Image:
    font = _load_font(font_size)
    size = math.ceil(font.getlength(text)) + 4, round(font_size * 1.3)
    image = Image.new("RGB", size, background_color)
    ImageDraw.Draw(image).text((2, 0), text, "black", font)
    return image


@functools.cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Use matplotlib's font, because Pillow's default font has no accented letters."""
    from matplotlib import get_data_path  # slow to import, and prediction without --draw does not need it

    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", font_size)
