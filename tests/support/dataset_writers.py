"""Writers of small datasets, in the layouts that each format's tools produce."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

CLASSES = ("bus", "car")


def make_image(seed, size=(64, 48)):
    """Return smooth random noise, which resembles its own crops but no other seed's image."""
    noise = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


@dataclass
class LabeledImage:
    name: str
    image: Image.Image
    boxes: list = field(default_factory=lambda: [("bus", 8, 6, 24, 30), ("car", 32, 12, 56, 36)])
    split: str = "train"

    @property
    def stem(self):
        return Path(self.name).stem


def make_labeled_images(train=8, val=3, test=0):
    splits = ["train"] * train + ["val"] * val + ["test"] * test
    return [
        LabeledImage(f"{i:03}.jpg", make_image(i), split=split) for i, split in enumerate(splits)
    ]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def replace_text(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    write_file(path, text.replace(old, new))


def group_by_split(examples):
    return {
        example.split: [s for s in examples if s.split == example.split] for example in examples
    }


def format_yolo_labels(example):
    width, height = example.image.size
    return "".join(
        f"{CLASSES.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, x1, y1, x2, y2 in example.boxes
    )


def write_yolo(root, examples):
    for example in examples:
        write_file(root / "images" / example.split / example.name, example.image)
        write_file(
            root / "labels" / example.split / f"{example.stem}.txt", format_yolo_labels(example)
        )
    splits = "".join(f"{split}: images/{split}\n" for split in group_by_split(examples))
    write_file(root / "data.yaml", f"{splits}names: [bus, car]\n")
    return root


def write_darknet(root, examples):
    for example in examples:
        write_file(root / f"obj_{example.split}_data" / example.name, example.image)
        write_file(
            root / f"obj_{example.split}_data" / f"{example.stem}.txt", format_yolo_labels(example)
        )
    config = "classes = 2\nnames = data/obj.names\n"
    for split, members in group_by_split(examples).items():
        write_file(
            root / f"{split}.txt", "".join(f"data/obj_{split}_data/{s.name}\n" for s in members)
        )
        config += f"{split.replace('val', 'valid')} = data/{split}.txt\n"
    write_file(root / "obj.names", "bus\ncar\n")
    write_file(root / "obj.data", config)
    return root


def write_voc(root, examples):
    for example in examples:
        objects = "".join(
            f"<object><name>{escape(name)}</name><difficult>0</difficult><bndbox><xmin>{x1}</xmin>"
            f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for name, x1, y1, x2, y2 in example.boxes
        )
        size = "<size><width>{}</width><height>{}</height></size>".format(*example.image.size)
        write_file(root / "JPEGImages" / example.name, example.image)
        write_file(
            root / "Annotations" / f"{example.stem}.xml",
            f"<annotation><filename>{example.name}</filename>{size}\n{objects}</annotation>\n",
        )
    for split, members in group_by_split(examples).items():
        write_file(
            root / "ImageSets/Main" / f"{split}.txt", "".join(f"{s.stem}\n" for s in members)
        )
    return root


def write_coco(root, examples):
    categories = [{"id": 3, "name": "bus"}, {"id": 7, "name": "car"}]
    ids = {category["name"]: category["id"] for category in categories}
    for split, members in group_by_split(examples).items():
        images, annotations = [], []
        for index, example in enumerate(members):
            write_file(root / f"{split}2017" / example.name, example.image)
            width, height = example.image.size
            images.append(
                {"id": index, "file_name": example.name, "width": width, "height": height}
            )
            annotations += [
                {"image_id": index, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for name, x1, y1, x2, y2 in example.boxes
            ]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_file(root / "annotations" / f"instances_{split}2017.json", json.dumps(document))
    return root


def write_labelme(root, examples):
    for example in examples:
        shapes = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"}
            for name, x1, y1, x2, y2 in example.boxes
        ]
        width, height = example.image.size
        fields = {"imagePath": example.name, "imageWidth": width, "imageHeight": height}
        write_file(root / example.split / example.name, example.image)
        write_file(
            root / example.split / f"{example.stem}.json", json.dumps({"shapes": shapes, **fields})
        )
    return root


def write_cvat(root, examples):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    lines = [f"<annotations><meta><project><labels>{labels}</labels></project></meta>"]
    for example in examples:
        write_file(root / "images" / example.name, example.image)
        size = 'width="{}" height="{}"'.format(*example.image.size)
        lines.append(
            f'<image name={quoteattr(example.name)} subset="{example.split.title()}" {size}>'
        )
        lines += [
            f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>'
            for name, x1, y1, x2, y2 in example.boxes
        ]
        lines.append("</image>")
    write_file(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return root


WRITERS = {
    "yolo": write_yolo,
    "darknet": write_darknet,
    "voc": write_voc,
    "coco": write_coco,
    "labelme": write_labelme,
    "cvat": write_cvat,
}


def list_boxes(dataset, sample):
    pairs = zip(sample.labels, sample.boxes.tolist(), strict=True)
    return [(dataset.classes[label], *(round(value, 2) for value in box)) for label, box in pairs]


def get_loaded_boxes(dataset):
    """Return the boxes of `dataset`, keyed like those of `get_expected_boxes`."""
    return {
        (split, sample.image.name): list_boxes(dataset, sample)
        for split, samples in dataset.splits.items()
        for sample in samples
    }


def get_expected_boxes(examples):
    return {(example.split, example.name): example.boxes for example in examples}
