"""Hand-written detections, and their reference scores from unmodified pycocotools."""

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def make_detections(*rows):
    """Build one image's boxes, scores and labels from `rows` of (label, box, score)."""
    table = np.float32([[label, *box, score] for label, box, score in rows]).reshape(-1, 6)
    return table[:, 1:5], table[:, 5], table[:, 0].astype(np.intp)


def evaluate_with_pycocotools(scenes, detections, num_classes, is_crowd=()):
    """Return the summarized `COCOeval` of `detections` on (width, height, objects) `scenes`.

    `is_crowd` has a flag for each object of all scenes.
    """

    def make_annotation(image_id, label, box):
        x, y, width, height = map(float, [*box[:2], *np.subtract(box[2:], box[:2])])
        geometry = {"bbox": [x, y, width, height], "area": width * height}
        return {"image_id": image_id, "category_id": int(label), "iscrowd": 0, **geometry}

    annotations = [
        make_annotation(image_id, label, box)
        for image_id, (_, _, objects) in enumerate(scenes)
        for label, box in objects
    ]
    for index in np.flatnonzero(is_crowd):
        annotations[index]["iscrowd"] = 1
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": image_id} for image_id in range(len(scenes))],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
    }
    ground_truth.createIndex()
    results = [
        make_annotation(image_id, label, box) | {"score": score}
        for image_id, columns in enumerate(detections)
        for box, score, label in zip(*columns, strict=True)
    ]
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator
