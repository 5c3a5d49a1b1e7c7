"""The model card, which is the README.md of an export."""

import json
import textwrap
from collections.abc import Iterator, Sequence

from ..data.config import Preprocessing
from ..evaluation.results import ClassAccuracy
from ..runtimes.postprocessing import NMS_IOU
from ..runtimes.registry import RUNTIMES, Runtime
from ..runtimes.resizing import PADDING
from .costs import ExportCost
from .metadata import ExportMetadata
from .verification import VerificationResult

CARD_TEMPLATE = """\
# Object detector

Trained and exported by lpsearch: {model.params:,} parameters, {model.gflops:.3g} GFLOPs per \
image, {model.dtype}, for {runtime.title}.

    pip install numpy {runtime.package} opencv-python-headless
    python detect.py photo.jpg clip.mp4 0    # an image, a video, a camera

`detect` takes RGB arrays, so convert OpenCV's BGR frames:

    from detect import load_detector
    detector = load_detector()
    for label, score, xyxy in detector.detect(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)):
        print(label, score, xyxy)

## Classes

In the order of the scores:

{classes}

## {score_title}

| mAP50 | mAP50-95 | Precision | Recall | `min_score` |
|---|---|---|---|---|
| {model.accuracy.map50:.3f} | {model.accuracy.map50_95:.3f} | {model.accuracy.precision:.3f} \
| {model.accuracy.recall:.3f} | {model.accuracy.min_score:.3f} |

Measured on the validation split, which also selected `min_score`. Expect less under domain shift.
{notes}
## Latency and energy

{cost}

## Input and outputs

{interface}
{conversion}Resize the image to {model.shape.image_size} pixels on its longer side, or fewer if it \
would not fit, and pad the right and bottom with {padding}. Keep scores of at least `min_score`, \
and apply per-class non-maximum suppression at an IoU of {nms_iou}. `detect.py` does all of this.

## Configuration

{config}
"""
COST_TEMPLATE = """\
| | Latency, ms | Energy, mJ |
|---|---|---|
| Network | {cost.latency_ms:.3g} | {cost.energy_mj:.3g} |
{frame_row}
At batch size 1 with {cost.threads} thread(s), on {cost.energy_device}. Energy is {source}."""
DECODED_INTERFACE = """\
| Name | Type and shape | Content |
|---|---|---|
| `images` | uint8 (1, {height}, {width}, 3) | RGB from 0 to 255 |
| `boxes` | float32 (1, N, 4) | Left, top, right and bottom, in pixels of `images` |
| `scores` | float32 (1, N, {num_classes}) | From 0 to 1, for each class |
"""
RAW_INTERFACE = """\
The input is RGB from 0 to 255, as {input}. The outputs are the head's convolutions, from the \
finest level to the coarsest. `HeadDecoder` in `detect.py` turns them into boxes and scores, with \
the arguments under `head` in the metadata.
"""
RAW_INPUTS = {
    Runtime.ONNX_RUNTIME: "float32 (1, 3, {height}, {width})",
    Runtime.NCNN: "float32 (3, {height}, {width})",
    Runtime.LITERT: "(1, {height}, {width}, 3): float32 in an fp32 file, and uint8 in an INT8 file",
}
VERIFICATION_TEMPLATE = (
    "On {0.images} images and their wide and tall crops, this file differed from PyTorch by at "
    "most {0.box_error_px:.2g} pixels and {0.score_error:.2g} in score."
)


def render_model_card(
    metadata: ExportMetadata,
    verification: VerificationResult | None,
    cost: ExportCost | None,
    verdict: str | None,
    is_raw: bool,
    classes: Sequence[ClassAccuracy] = (),
) -> str:
    """Render a model card as Markdown.

    Args:
        metadata: Describes the model.
        verification: Its difference from PyTorch, which an INT8 `verdict` replaces.
        cost: Its latency and energy, if they could be measured.
        verdict: From `judge_quantization`.
        is_raw: Whether the graph ends at the head's convolutions.
        classes: The validation scores of each class, if they are known.
    """
    sizes = {"height": metadata.shape.height, "width": metadata.shape.width}
    interface = DECODED_INTERFACE.format(**sizes, num_classes=len(metadata.classes))
    if is_raw:
        interface = RAW_INTERFACE.format(input=RAW_INPUTS[metadata.runtime].format(**sizes))
    notes = [verdict or (verification and VERIFICATION_TEMPLATE.format(verification))]
    if recalls := {c.name: round(c.recall, 2) for c in classes if c.recall is not None}:
        notes.append(f"Recall by class:\n\n{_format_code_block(recalls)}")
    if thresholds := metadata.class_min_scores:
        notes.append(
            f"These classes have their own thresholds:\n\n{_format_code_block(thresholds)}"
        )
    if metadata.is_agreement:
        notes.append("The validation images were model-labelled, so this is not accuracy.")
    return CARD_TEMPLATE.format(
        model=metadata,
        runtime=RUNTIMES[metadata.runtime],
        classes=_format_code_block(metadata.classes),
        score_title="Agreement with the teacher" if metadata.is_agreement else "Accuracy",
        notes="".join(f"\n{note}\n" for note in notes if note),
        cost=_describe_cost(cost) if cost else "Not measured. `lpsearch measure` gives the reason.",
        interface=interface,
        config=_format_code_block(metadata.candidate.config),
        conversion="".join(_describe_conversion(metadata.preprocessing)),
        padding=PADDING,
        nms_iou=NMS_IOU,
    )


def _describe_cost(cost: ExportCost) -> str:
    frame_row = ""
    if cost.frame_ms and cost.frame_mj:
        frame_row = (
            f"| {cost.frame_size} frame to boxes | {cost.frame_ms:.3g} | {cost.frame_mj:.3g} |\n"
        )
    is_estimate = cost.energy_source == "estimate"
    source = "estimated from CPU time" if is_estimate else f"measured by {cost.energy_source}"
    return COST_TEMPLATE.format(cost=cost, frame_row=frame_row, source=source)


def _describe_conversion(preprocessing: Preprocessing) -> Iterator[str]:
    ranges = {"16-bit": preprocessing.integer_range, "float": preprocessing.float_range}
    for kind, value_range in ranges.items():
        if value_range:
            low, high = value_range
            yield f"Map {kind} pixels linearly, with {low:g} at 0 and {high:g} at 256, and clip. "


def _format_code_block(value: object) -> str:
    """Format `value` as indented JSON. Unlike a fenced block, no class name can terminate it."""
    return textwrap.indent(json.dumps(value, ensure_ascii=False, indent=1), "    ")
