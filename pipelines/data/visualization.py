"""Rendering of boxes and contact sheets."""

import colorsys
import functools
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .config import Preprocessing
from .dataset import Dataset, Sample
from .images import decode_image

GOLDEN_RATIO_CONJUGATE = 0.618034  # a hue step that keeps any number of hues apart
COLUMN_COUNT, ROW_COUNT = 6, 4
CELL_SIZE, TITLE_HEIGHT = 320, 20  # pixels
ROW_HEIGHT = CELL_SIZE + TITLE_HEIGHT


class SheetCell(NamedTuple):
    """An image file of a contact sheet. The last fields are the arguments of `draw_boxes`."""

    image: Path
    title: str
    boxes_xyxy: ArrayLike
    labels: ArrayLike
    captions: Sequence[str]


def draw_boxes(
    image: NDArray[np.uint8], boxes_xyxy: ArrayLike, labels: ArrayLike, captions: Sequence[str]
) -> NDArray[np.uint8]:
    """Return a copy of `image` with each box outlined and captioned in its class's color.

    Args:
        image: RGB pixels (H, W, 3).
        boxes_xyxy: (N, 4) as x1, y1, x2, y2, in pixels.
        labels: (N,) class ids, which select the colors.
        captions: The text above each box. An empty caption is not drawn.
    """
    draw_boxes_in_place(canvas := Image.fromarray(image), boxes_xyxy, labels, captions)
    return np.array(canvas)


def draw_boxes_in_place(
    image: Image.Image, boxes_xyxy: ArrayLike, labels: ArrayLike, captions: Sequence[str]
) -> None:
    """Draw on the PIL `image` itself. See `draw_boxes` for the other arguments."""
    draw = ImageDraw.Draw(image)
    line_width = max(2, round(max(image.size) / 400))
    boxes = np.reshape(boxes_xyxy, (-1, 4)).tolist()
    colors = [_get_color(label) for label in np.ravel(labels).tolist()]
    for (x1, y1, x2, y2), color in zip(boxes, colors, strict=True):
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=color, width=line_width)
    for (x1, y1, _, _), color, caption in zip(boxes, colors, captions, strict=True):
        if caption:
            tag = _render_caption(caption, color, 6 * line_width)
            x, y = min(x1, image.width - tag.width), y1 - tag.height + 1
            image.paste(tag, (max(0, int(x)), max(0, int(y))))


@functools.lru_cache(1024)  # rendering text takes as long as a small detector's inference
def _render_caption(caption: str, color: tuple[int, ...], size: int) -> Image.Image:
    font = ImageFont.load_default(size)
    _, _, width, height = font.getbbox(caption)
    tag = Image.new("RGB", (int(width) + 3, int(height) + 2), color)
    ImageDraw.Draw(tag).text((1, 0), caption, "black", font)
    return tag


def contact_sheet(dataset: Dataset) -> NDArray[np.uint8]:
    """Return an RGB grid (H, W, 3) of annotated images from every split of `dataset`."""
    limit = COLUMN_COUNT * ROW_COUNT // len(splits := dataset.splits)
    cells = [(name, sample) for name in splits for sample in _select_samples(splits[name], limit)]
    return render_sheet(
        [
            SheetCell(
                s.image,
                f"{name}: {s.image.name}",
                s.boxes,
                s.labels,
                [dataset.classes[label] for label in s.labels],
            )
            for name, s in cells
        ],
        dataset.preprocessing,
    )


def render_sheet(cells: Sequence[SheetCell], preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return an RGB grid (H, W, 3) of `cells`, whose images are decoded with `preprocessing`."""
    row_count = math.ceil(len(cells) / COLUMN_COUNT)
    sheet = Image.new("RGB", (COLUMN_COUNT * CELL_SIZE, row_count * ROW_HEIGHT), "white")
    draw = ImageDraw.Draw(sheet)
    for index, (path, title, boxes, labels, captions) in enumerate(cells):
        image, width, height, *_ = decode_image(path, CELL_SIZE, preprocessing)
        image = ImageOps.contain(image, (CELL_SIZE - 4, CELL_SIZE))
        draw_boxes_in_place(
            image, np.multiply(boxes, max(image.size) / max(width, height)), labels, captions
        )
        x, y = index % COLUMN_COUNT * CELL_SIZE + 2, index // COLUMN_COUNT * ROW_HEIGHT
        draw.text((x, y + 4), title[:44], "black", font_size=12)
        sheet.paste(image, (x, y + TITLE_HEIGHT))
    return np.array(sheet)


def _select_samples(samples: list[Sample], max_count: int) -> list[Sample]:
    """Return up to `max_count` random `samples` that cover as many classes as possible."""
    shuffled = random.Random(0).sample(samples, len(samples))
    by_class = {label: sample for sample in shuffled for label in sample.labels.tolist()}
    return list(dict.fromkeys([*by_class.values(), *shuffled[:max_count]]))[:max_count]


def _get_color(label: int) -> tuple[int, ...]:
    hue = label * GOLDEN_RATIO_CONJUGATE % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.7, 1))
