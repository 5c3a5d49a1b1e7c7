"""The setup and results of Qi and He, "Low-power neural network based on YOLOv5s"."""

from typing import NamedTuple

IMAGE_SIZE, NUM_CLASSES = 640, 6
BLOCKS = "backbone", "sppf", "attention", "neck", "loss"  # the choices in which its rows differ

# By row name, the row that it modifies.
PARENTS = {
    "shuffle": "yolov5s",
    "shuffle-se": "shuffle",
    "shuffle-cbam": "shuffle",
    "shuffle-dw": "shuffle-cbam",
    "shuffle-dw-wiou": "shuffle-dw",
}


class PaperResult(NamedTuple):
    """One row's published results, or None where there is none. Ratios are to yolov5s."""

    params: int | None = None
    gflops: float | None = None
    end_to_end_ms: float | None = None
    file_mb: float | None = None
    map50: float | None = None
    map50_95: float | None = None
    train_energy_ratio: float | None = None
    inference_energy_ratio: float | None = None


PAPER_RESULTS = {
    "yolov5s": PaperResult(7_035_811, 16.0, 23.8, 14.4, 0.6573, 0.4232, 1.0, 1.0),
    "shuffle": PaperResult(3_344_392, 2.9, 21.5, None, 0.6100, 0.3225),
    "shuffle-se": PaperResult(3_381_416, 2.9, 22.0, None, 0.6210, 0.3770),
    "shuffle-cbam": PaperResult(3_381_514, 3.0, 22.5, None, 0.6450, 0.3960),
    "shuffle-dw": PaperResult(1_126_730, 2.0, 19.3, 2.4, 0.6185, 0.3228),
    "shuffle-dw-wiou": PaperResult(1_126_730, 2.0, 19.3, 2.4, 0.6350, 0.3950, 0.34, 0.60),
}
