"""Writers of datasets that CVAT, Label Studio and lpsearch import. They keep no boxes in memory."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from ..evaluation.metrics import ImageDetections

DESCRIPTION = "Model-labelled by lpsearch. No person has reviewed these labels."


class YoloWriter:
    """Writes `data.yaml` for CVAT, and below `train/` the layout that Label Studio converts.

    Args:
        directory: The dataset's root.
        classes: The class names, by label.

    Attributes:
        image_directory: Where the caller puts the images.
    """

    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self._directory, self._classes = directory, classes
        self.image_directory = directory / "train" / "images"
        (directory / "train" / "labels").mkdir(parents=True)

    def add_image(self, name: str, size: tuple[int, int], detections: ImageDetections) -> None:
        """Add the `detections` of the image `name`, whose width and height are `size`."""
        corners = detections[0].reshape(-1, 2, 2) / size
        boxes = np.hstack([corners.mean(1), corners[:, 1] - corners[:, 0]]).tolist()
        rows = zip(detections[2].tolist(), boxes, strict=True)
        text = "".join(
            "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *box) for label, box in rows
        )
        (self._directory / "train" / "labels" / f"{Path(name).stem}.txt").write_text(text)

    def close(self) -> None:
        config = {"train": "train/images", "names": dict(enumerate(self._classes))}
        text = f"# {DESCRIPTION}\n{yaml.safe_dump(config, allow_unicode=True, sort_keys=False)}"
        (self._directory / "data.yaml").write_text(text, "utf-8")
        names = "".join(f"{' '.join(name.split())}\n" for name in self._classes)
        (self._directory / "train" / "classes.txt").write_text(names, "utf-8")


class CocoWriter:
    """Writes `annotations/instances_train.json`. See `YoloWriter` for the arguments."""

    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self._path, self._classes = directory / "annotations" / "instances_train.json", classes
        self.image_directory = directory / "images" / "train"
        self._path.parent.mkdir()
        create_file = partial(tempfile.TemporaryFile, dir=directory)
        self._files = {"images": create_file(), "annotations": create_file()}
        self._counts = dict.fromkeys(self._files, 0)

    def add_image(self, name: str, size: tuple[int, int], detections: ImageDetections) -> None:
        image_id = self._add_entry("images", file_name=name, width=size[0], height=size[1])
        for (x1, y1, x2, y2), score, label in zip(*(c.tolist() for c in detections), strict=True):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            fields = {"bbox": box, "area": round(box[2] * box[3], 2), "score": round(score, 4)}
            ids = {"image_id": image_id, "category_id": label + 1}
            self._add_entry("annotations", **ids, **fields, iscrowd=0, segmentation=[])

    def _add_entry(self, key: str, **fields: object) -> int:
        self._counts[key] = entry_id = self._counts[key] + 1
        separator = b",\n" if entry_id > 1 else b"\n"
        self._files[key].write(separator + json.dumps({"id": entry_id, **fields}).encode())
        return entry_id

    def close(self) -> None:
        names = enumerate(self._classes, 1)
        categories = [{"id": i, "name": name, "supercategory": ""} for i, name in names]
        header = {"info": {"description": DESCRIPTION}, "licenses": [], "categories": categories}
        with self._path.open("wb") as output:
            output.write(json.dumps(header).removesuffix("}").encode())
            for key, file in self._files.items():
                with file:
                    output.write(f',\n"{key}": ['.encode())
                    file.seek(0)
                    shutil.copyfileobj(file, output)
                    output.write(b"]")
            output.write(b"}\n")


LABEL_WRITERS = {"yolo": YoloWriter, "coco": CocoWriter}
