"""Infers the layout and the class names of another tool's ONNX detector from the file."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...blocks.errors import InputError, get_registered
from ..runtimes.third_party import LAYOUTS, SIZE_INPUT, YOLOX_STRIDES, build_inputs
from . import coco_classes
from .options import ModelOptions, ThirdPartySpec

STRIDE_SETS = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
YOLOV5_ANCHOR_COUNT = 3
MAX_END_TO_END_ROWS = 1000  # or one for each cell
MAX_METADATA_LENGTH = 1 << 20
MAX_NUMBERED_CLASSES = 2000  # for a layout whose shapes do not show the count
MAX_INPUT_SIZE = 8192

type Shapes = Mapping[str, tuple[int, ...]]  # by output name, without the batch axis


def inspect_third_party_model(
    session: Any, path: Path, options: ModelOptions, needs_names: bool = True
) -> ThirdPartySpec:
    """Describe the ONNX Runtime `session` of the file `path`, after running it once.

    Without `needs_names`, the classes of a file that names none are numbered.

    Raises:
        InputError: It is no detector, or `options` lacks what the file leaves open.
    """
    metadata = _parse_metadata(session)
    if (task := metadata.get("task", "detect")) != "detect":
        raise InputError(f"{path} is a model for the task {task!r}. Export a detection model.")
    width, height = _get_input_size(session, path, options.input_size or metadata.get("imgsz"))
    if options.input_size not in (None, max(width, height)):
        raise InputError(f"{path} has a fixed input of {width}x{height}. Omit --input-size.")
    try:
        arrays = session.run(None, build_inputs(session, np.zeros((1, 3, height, width), "f4")))
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(f"{path} does not run on one {width}x{height} image: {error}") from error
    names = [output.name for output in session.get_outputs()]
    shapes = {name: np.shape(array)[1:] for name, array in zip(names, arrays, strict=True)}
    layouts = _list_possible_layouts(shapes, width, height)
    if options.layout:
        get_registered("--layout", options.layout, LAYOUTS)
        layouts = {name: count for name, count in layouts.items() if name == options.layout}
    elif len(layouts) > 1:
        layouts = _apply_hints(layouts, metadata)
    description = ", ".join(f"{name} {(1, *shape)}" for name, shape in shapes.items())
    if not layouts:
        expected = f"--layout {options.layout}" if options.layout else " or ".join(LAYOUTS)
        raise InputError(f"The outputs of {path} are {description}, which do not fit {expected}.")
    if len(layouts) > 1:
        flags = " or ".join(f"--layout {name}" for name in layouts)
        raise InputError(f"The output {description} of {path} is ambiguous. Pass {flags}.")
    [(layout, class_count)] = layouts.items()
    numbers = None if needs_names else [*range(class_count or MAX_NUMBERED_CLASSES)]
    classes = _resolve_classes(
        options.class_names or metadata.get("names") or numbers, class_count, path
    )
    return ThirdPartySpec(layout, classes, tuple(names), width, height)


def list_caveats(session: Any) -> list[str]:
    """Return what a user should know about the scores of `session`."""
    arguments = _parse_metadata(session).get("args")
    if isinstance(arguments, dict) and arguments.get("nms") is True:
        return ["The file was exported with nms=True, whose built-in score threshold lowers mAP."]
    return []


def _parse_metadata(session: Any) -> dict[str, Any]:
    """Ultralytics stores Python literals. Any other value stays a string."""
    metadata = dict(session.get_modelmeta().custom_metadata_map)
    for key, text in metadata.items():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            metadata[key] = ast.literal_eval(text[:MAX_METADATA_LENGTH])
    return metadata


def _get_input_size(session: Any, path: Path, default: Any) -> tuple[int, int]:
    inputs = [spec for spec in session.get_inputs() if spec.name != SIZE_INPUT]
    shape = inputs[0].shape if len(inputs) == 1 and "float" in inputs[0].type else []
    if len(shape) != 4 or any(
        isinstance(a, int) and a != b for a, b in zip(shape, (1, 3), strict=False)
    ):
        found = ", ".join(f"{spec.type} {spec.shape}" for spec in inputs)
        raise InputError(f"{path} takes {found}, but one float input (1, 3, H, W) is required.")
    defaults = [*default, None, None][:2] if isinstance(default, list | tuple) else [default] * 2
    height, width = (
        a if isinstance(a, int) else b for a, b in zip(shape[2:], defaults, strict=True)
    )
    if not (isinstance(width, int) and isinstance(height, int)):
        raise InputError(f"{path} accepts any size. Pass the one that you deploy as --input-size.")
    if not 0 < min(width, height) <= max(width, height) <= MAX_INPUT_SIZE:
        raise InputError(f"The input of {path} is {width}x{height}; the limit is {MAX_INPUT_SIZE}.")
    return width, height


def _list_possible_layouts(shapes: Shapes, width: int, height: int) -> dict[str, int | None]:
    """Return the layouts that fit `shapes`, each with its class count if that follows from them."""
    if shapes.keys() >= {"labels", "boxes", "scores"}:
        return {"d-fine": None}
    if shapes.keys() >= {"dets", "labels"} and len(shapes["labels"]) == 2:
        return {"rf-detr": shapes["labels"][1]}
    if len(shape := next(iter(shapes.values()))) != 2:
        return {}

    def count_cells(strides: Sequence[int]) -> int:
        return sum((width // stride) * (height // stride) for stride in strides)

    (row_count, column_count), layouts = shape, dict[str, int | None]()
    cell_counts = [*map(count_cells, STRIDE_SETS)]
    if column_count in cell_counts and row_count > 4:
        layouts["yolov8"] = row_count - 4
    if row_count / YOLOV5_ANCHOR_COUNT in cell_counts and column_count > 5:
        layouts["yolov5"] = column_count - 5
    if row_count == count_cells(YOLOX_STRIDES) and column_count > 5:
        layouts["yolox"] = column_count - 5
    if column_count == 6 and (row_count <= max(MAX_END_TO_END_ROWS, cell_counts[0]) or not layouts):
        layouts |= {"end-to-end": None, "ultralytics-detr": None}
    return layouts


def _apply_hints(
    layouts: dict[str, int | None], metadata: Mapping[str, Any]
) -> dict[str, int | None]:
    """Narrow `layouts` by what the metadata of Ultralytics' and YOLOv5's exporters shows."""
    if metadata.get("author") != "Ultralytics":
        is_yolov5 = metadata.keys() >= {"stride", "names"} and "yolov5" in layouts
        return {"yolov5": layouts["yolov5"]} if is_yolov5 else layouts
    description = f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")
    name = "ultralytics-detr" if "rtdetr" in description else "end-to-end"
    name = name if name in layouts else "yolov8"
    return {name: layouts[name]} if name in layouts else layouts


def _resolve_classes(names: Any, class_count: int | None, path: Path) -> tuple[str, ...]:
    if names == "coco":
        names = coco_classes.NAMES_BY_ID if class_count == 91 else coco_classes.NAMES
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index), "")) for index in range(len(names))]
    if not isinstance(names, list | tuple):
        count = f" for its {class_count} classes" if class_count else ""
        raise InputError(
            f"{path} stores no class names{count}. Pass them in order as --class-names A,B, or a "
            "file with one on each line, or --class-names coco."
        )
    if class_count not in (None, len(names)):
        raise InputError(
            f"{path} has {class_count} classes, but {len(names)} names. Pass --class-names with "
            "one for each class. An empty name skips a class, such as a background at index 0."
        )
    return tuple(map(str, names))
