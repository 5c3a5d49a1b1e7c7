"""Small ONNX files in other tools' layouts, whose outputs are constants that encode given boxes."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEIGHT = 192, 128
STRIDES = 8, 16, 32
CELL_COUNT = sum((WIDTH // stride) * (HEIGHT // stride) for stride in STRIDES)


def convert_to_input_pixels(layout, xyxy, source_size):
    """Return the box `xyxy` of an image with `source_size`, as `layout` resizes that image."""
    scales, offset = np.divide((WIDTH, HEIGHT), source_size), np.zeros(2)
    if layout not in ("d-fine", "rf-detr", "ultralytics-detr"):
        scales[:] = scales.min()
    if layout in ("yolov5", "yolov8", "end-to-end"):
        offset = ((WIDTH, HEIGHT) - scales * source_size) // 2
    return (np.reshape(xyxy, (2, 2)) * scales + offset).ravel()


def encode_outputs(layout, detections, class_count):
    """Return the outputs by name for `detections`: (xyxy in input pixels, score, label)."""
    # At a small size, Ultralytics' end-to-end output has as many rows as a one-class YOLOX.
    row_counts = dict.fromkeys(["yolov8", "yolox", "end-to-end"], CELL_COUNT)
    row_count = (row_counts | {"yolov5": 3 * CELL_COUNT}).get(layout, 300)
    corners, boxes = np.zeros((row_count, 4)), np.zeros((row_count, 4))
    best, labels, scores = (
        np.zeros(row_count),
        np.zeros(row_count),
        np.zeros((row_count, class_count)),
    )
    for index, (xyxy, score, label) in enumerate(detections):
        corners[index], best[index], labels[index], scores[index, label] = xyxy, score, label, score
        boxes[index] = *(xyxy[:2] + xyxy[2:]) / 2, *xyxy[2:] - xyxy[:2]
    normalized, objectness = boxes / (WIDTH, HEIGHT, WIDTH, HEIGHT), np.full((row_count, 1), 0.95)
    match layout:
        case "yolov5":
            return {"output0": np.hstack([boxes, objectness, scores / 0.95])}
        case "yolov8":
            return {"output0": np.hstack([boxes, scores]).T}
        case "end-to-end":
            return {"output0": np.column_stack([corners, best, labels])}
        case "ultralytics-detr":
            return {"output0": np.column_stack([normalized, best, labels])}
        case "yolox":  # the first cells are in the top row of the finest level
            for index, box in enumerate(boxes[: len(detections)]):
                box[:] = box[0] / 8 - index, box[1] / 8, *(math.log(side / 8) for side in box[2:])
            return {"output": np.hstack([boxes, objectness, scores / 0.95])}
        case "d-fine":
            return {"labels": labels.astype(np.int64), "boxes": corners, "scores": best}
    return {"dets": normalized, "labels": np.log((scores + 1e-9) / (1 - scores))}


def write_model(path, layout, detections=(), class_count=3, metadata=None, size=(HEIGHT, WIDTH)):
    """Write a detector with one convolution, and the outputs of `encode_outputs`."""
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, *size])]
    if layout == "d-fine":
        inputs.append(helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, [1, 2]))
    constants = [numpy_helper.from_array(np.zeros((16, 3, 3, 3), np.float32), "weights")]
    nodes = [
        helper.make_node("Conv", ["images", "weights"], ["features"], pads=[1] * 4),
        helper.make_node("ReduceSum", ["features"], ["zero"], keepdims=0),
    ]
    outputs = []
    for name, array in encode_outputs(layout, detections, class_count).items():
        is_float = array.dtype.kind == "f"
        constants.append(
            numpy_helper.from_array(array[None].astype("f4" if is_float else "i8"), f"{name}/value")
        )
        operation = (
            ("Add", [f"{name}/value", "zero"]) if is_float else ("Identity", [f"{name}/value"])
        )
        nodes.append(helper.make_node(*operation, [name]))
        outputs.append(
            helper.make_tensor_value_info(name, constants[-1].data_type, [1, *array.shape])
        )
    graph = helper.make_graph(nodes, "detector", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path
