"""A synthetic dataset, for running lpsearch without data or network access.

Classes differ only in shape. Objects are small, rotated and overlapping, on a cluttered background,
so that accuracy improves with both model capacity and resolution.
"""

from pathlib import Path

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from ..utils.filesystem import atomic_write, get_cache_directory

SIDE = 128
MIN_RADIUS, MAX_RADIUS = 7, 30
MAX_OBJECT_COUNT = 6


def _build_polygon(point_count: int, inner_radius: float | None = None) -> NDArray[np.float64]:
    """Return the vertices (N, 2) of a unit regular polygon, or of a star with `inner_radius`."""
    radii = np.tile([1.0, inner_radius], point_count) if inner_radius else np.ones(point_count)
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


OUTLINES = {  # a second outline is a hole
    "cross": [_build_polygon(4, inner_radius=0.3)],
    "disc": [_build_polygon(24)],
    "ring": [_build_polygon(24), 0.55 * _build_polygon(24)],
    "square": [_build_polygon(4)],
    "star": [_build_polygon(6, inner_radius=0.55)],
    "triangle": [_build_polygon(3)],
}


def get_synthetic_dataset(train: int = 640, val: int = 160) -> Path:
    """Return the directory of a deterministic YOLO dataset, generated on first use.

    Args:
        train: The number of training images.
        val: The number of validation images.
    """
    directory = get_cache_directory("scenes") / f"{train}-{val}" / "synthetic"

    def write_file(name: str, content: bytes) -> None:
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)

    if not (directory / "data.yaml").exists():
        random = np.random.default_rng(0)
        for split, count in ("train", train), ("val", val):
            for index in range(count):
                image, lines = draw_scene(random)
                png = cv2.imencode(".png", image)[1].tobytes()
                write_file(f"images/{split}/{index:04}.png", png)
                write_file(f"labels/{split}/{index:04}.txt", "\n".join(lines).encode())
        config = {"train": "images/train", "val": "images/val", "names": list(OUTLINES)}
        write_file("data.yaml", yaml.safe_dump(config).encode())
    return directory


def draw_scene(random: np.random.Generator) -> tuple[NDArray[np.uint8], list[str]]:
    """Return an image (SIDE, SIDE, 3) and its YOLO label lines, sampled from `random`."""
    noise = random.integers(70, 186, (5, 5, 3), np.uint8)
    image = cv2.resize(noise, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    for start, end in random.integers(SIDE, size=(4, 2, 2)).tolist():
        cv2.line(image, start, end, random.integers(256, size=3).tolist(), 1, cv2.LINE_AA)

    lines, circles = [], []
    radii = np.exp(random.uniform(np.log(MIN_RADIUS), np.log(MAX_RADIUS), MAX_OBJECT_COUNT))
    for radius in sorted(radii[: random.integers(2, MAX_OBJECT_COUNT + 1)], reverse=True):
        center = random.uniform(radius, SIDE - radius, 2)
        if any(np.hypot(*(center - other)) < 0.75 * (radius + r) for other, r in circles):
            continue
        circles.append((center, radius))
        label, angle = random.integers(len(OUTLINES)), random.uniform(0, 2 * np.pi)
        cos, sin = np.cos(angle), np.sin(angle)
        rotation = radius * np.array([[cos, sin], [-sin, cos]])
        outlines = [outline @ rotation + center for outline in list(OUTLINES.values())[label]]
        color = (random.integers(-50, 50, 3) % 256).tolist()  # each channel dark or bright
        fixed_point = [((outline - 0.5) * 16).round().astype(np.int32) for outline in outlines]
        cv2.fillPoly(image, fixed_point, color, cv2.LINE_AA, shift=4)
        low, high = outlines[0].min(0) / SIDE, outlines[0].max(0) / SIDE
        box = *(low + high) / 2, *high - low
        lines.append(" ".join([str(label), *(f"{value:.4f}" for value in box)]))
    return (image + random.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), lines
