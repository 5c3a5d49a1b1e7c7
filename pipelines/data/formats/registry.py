"""Selection of the reader for a dataset's annotation format."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ....blocks.errors import InputError
from ..annotations import Annotations
from ..files import read_json, read_xml
from ..format_detection import FORMAT_SIGNATURES
from ..path_names import find_split_word
from ..source import Source
from .coco import Document, read_coco
from .cvat import read_cvat
from .label_studio import read_label_studio
from .labelme import read_labelme
from .voc import read_voc
from .yolo import read_yolo

# In order of priority for a directory with several formats: earlier ones preserve more.
READERS: dict[str, Callable[[Source, list[Path]], Annotations]] = {
    "coco": read_coco,
    "voc": read_voc,
    "cvat": read_cvat,
    "labelme": read_labelme,
    "yolo": read_yolo,
    "label-studio": read_label_studio,
}


class NoLabelsError(InputError):
    """A path has no label file, or no box in any of them."""


def read_annotations(source: Source) -> tuple[str, Annotations]:
    """Return the format name and the annotations of `source`.

    Raises:
        InputError: There are no labels, or a file that the whole dataset depends on is invalid.
    """
    by_format = _group_files_by_format(source)
    configs = by_format.pop("yolo-config", [])
    formats = [name for name in READERS if name in by_format]
    # A YOLO config file has priority, because it shows which labels the owner trains on.
    if formats[:1] == ["yolo"] or (configs and ("yolo" in formats or not formats)):
        name, files = "yolo", configs
    elif formats:
        name, files = formats[0], by_format[formats[0]]
    else:
        raise build_no_labels_error(source)
    if others := [other for other in formats if other != name]:
        source.diagnostics.notes.append(
            f"Read as {name}. There are also {', '.join(others)} labels: to use those, pass their "
            "file or directory as the path."
        )
    return name, READERS[name](source, files)


def build_no_labels_error(source: Source) -> NoLabelsError:
    """Return the error for a `source` without labels."""
    return NoLabelsError(
        f"No labels found in {source.path}. Pass the directory with both images and labels, in "
        "YOLO, COCO JSON, Pascal VOC, LabelMe, CVAT XML or Label Studio JSON format."
    )


def _group_files_by_format(source: Source) -> dict[str | None, list[Path]]:
    by_format = defaultdict(list)
    suffix = source.path.suffix.lower()
    if source.path.is_dir():
        for file in source.list_files(*FORMAT_SIGNATURES):
            by_format[source.detect_format(file)].append(file)
        # An empty or corrupt file that the dataset depends on must be reported, not ignored.
        if "coco" in by_format:
            by_format["coco"] += [file for file in by_format[None] if _has_coco_name(file)]
        if "yolo" in by_format:
            by_format["yolo-config"] += [f for f in by_format[None] if f.name == "data.yaml"]
    elif "yolo-config" in FORMAT_SIGNATURES.get(suffix, ()):
        by_format["yolo-config"].append(source.path)
    elif format_name := source.detect_format(source.path):
        by_format[format_name].append(source.path)
    elif suffix == ".json":
        read_json(source.path, Document)  # raises a specific error if the file is invalid
        by_format["coco"].append(source.path)
    elif suffix == ".xml":
        read_xml(source.path)
    return by_format


def _has_coco_name(file: Path) -> bool:
    stem = file.stem.lower()
    is_split_name = bool(find_split_word(stem)) and len(stem) < 11
    has_coco_stem = is_split_name or stem.startswith(("instances", "_annotations"))
    return has_coco_stem and file.suffix.lower() == ".json"
