"""Object detectors from the Hugging Face Hub, through the optional `transformers` package."""

import os
import threading
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..evaluation.metrics import ImageDetections
from ..models.device import select_device
from ..runtimes.detector import ImageDetector

DEFAULT_MIN_SCORE = 0.5
SOFTMAX_MIN_SCORE = 0.9  # DETR's softmax over the classes gives far higher scores than a sigmoid
SOFTMAX_MODEL_TYPES = "detr", "yolos", "table-transformer"
MIN_INPUT_SIZE = 480  # smaller images are enlarged only to this, as the time grows with the pixels
UNUSED_NAME = "N/A"


class HubDetector(ImageDetector):
    """Runs a detector of `transformers`. It loads only safetensors weights, and no remote code.

    Args:
        name: A repository on the Hub, or a directory that `save_pretrained` wrote.
        input_size: The input's longer side in pixels. The default is the image's, between
            `MIN_INPUT_SIZE` and the model's own size. A model with a fixed size ignores it.
        device: The PyTorch device. None selects one automatically.

    Raises:
        InputError: `transformers` is not installed, or cannot load `name`.
    """

    def __init__(self, name: str, input_size: int | None, device: str | None) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            transformers = import_module("transformers")
        except ImportError as error:
            advice = 'In the lpsearch checkout, run: pip install -e ".[hf]"'
            raise InputError(f"hf:{name} needs the `hf` extra. {advice}") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            model = transformers.AutoModelForObjectDetection.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, use_kernels=False
            )
        except Exception as error:  # from the network, the hub or the model's own classes
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"hf:{name} cannot be loaded as a detector: {reason}") from error
        self._device, self._input_size = select_device(device), input_size
        self._model = model.eval().to(self._device, memory_format=torch.channels_last)
        self._lock = threading.Lock()  # torch uses every core for one image
        names = (model.config.id2label[index] for index in range(model.config.num_labels))
        self.classes = ["" if name == UNUSED_NAME else name for name in names]
        is_softmax = model.config.model_type in SOFTMAX_MODEL_TYPES
        self.min_score = SOFTMAX_MIN_SCORE if is_softmax else DEFAULT_MIN_SCORE
        self.preprocessing = {"version": 2}

    def compute_detections(
        self, image: NDArray[np.uint8], size: tuple[int, int]
    ) -> ImageDetections:
        inputs = self._processor(
            images=np.array(image),
            return_tensors="pt",
            input_data_format="channels_last",
            size=self._choose_size(*size),
        )
        with self._lock, torch.inference_mode():
            outputs = self._model(**inputs.to(self._device))
            [result] = self._processor.post_process_object_detection(outputs, 0.0, [size[::-1]])
        boxes, scores, labels = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        kept = self.select_confident(scores, labels)
        kept = kept[np.argsort(-scores[kept], kind="stable")][: self.max_boxes]
        return boxes[kept].clip(0, size * 2).astype(np.float32), scores[kept], labels[kept]

    def _choose_size(self, width: int, height: int) -> Any:
        own = self._processor.size
        if not (shortest_edge := own.get("shortest_edge")):
            return own
        longer = self._input_size or max(width, height, MIN_INPUT_SIZE)
        shorter = max(round(longer * min(width, height) / max(width, height)), 1)
        if self._input_size or shorter < shortest_edge:
            return {"shortest_edge": shorter, "longest_edge": longer}
        return own
