"""The schema of `model.json`. This module does not import torch."""

from msgspec import Struct

from ...blocks.config import Candidate
from ..data.config import FORMAT_1_PREPROCESSING, DataChoice, Preprocessing
from ..data.frame_spec import FrameSpec
from ..data.input_shape import Aspect, InputShape
from ..evaluation.results import Accuracy

# The files of a trained model's directory.
METADATA_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"


class EpochRecord(Struct, frozen=True):
    """One point of a learning curve.

    Attributes:
        loss: Mean training loss of the epoch.
        train_seconds: Cumulative training time, excluding evaluation and pauses.
        train_energy_j: Cumulative training energy in joules, over the same time.
        accuracy: Validation accuracy, or None if the epoch was not evaluated.
    """

    loss: float
    train_seconds: float
    train_energy_j: float
    accuracy: Accuracy | None = None


class Lineage(Struct, frozen=True):
    """The models outside its study that a model learned from.

    Attributes:
        init: The MODEL argument whose weights it started from.
        init_digest: A hash of those weights.
        teacher: The MODEL argument that labelled some of its training images.
        model_label_digest: See `Dataset`.
    """

    init: str | None = None
    init_digest: str | None = None
    teacher: str | None = None
    model_label_digest: str | None = None

    @property
    def identity(self) -> dict[str, str | None]:
        """What must be equal for a run to resume."""
        return {"--init weights": self.init_digest, "model labels": self.model_label_digest}


class TrainingRecord(Struct, frozen=True):
    """How a model was trained. It is stored as `model.json`, and in each checkpoint.

    Attributes:
        candidate: The hyperparameters.
        seed: Seed of the initialization and the augmentation.
        data_fingerprint: Fingerprint of the dataset.
        classes: Class names, in the order of the model's scores.
        aspect: Typical aspect of the dataset's images, from which `shape` is derived.
        shape: The network's input shape.
        energy_source: The kind of meter that measured the training energy, or "estimate".
        energy_device: The device whose energy was measured.
        data: Location of the dataset, on which exports are verified.
        history: One record for each completed epoch.
        preprocessing: How images are decoded and resized for this model.
        frame: The source frame with which the end-to-end cost is measured.
        size_accuracies: Validation accuracy of the final weights at other input sizes.
        lineage: Its parent and its teacher.
        block_digests: The result of `get_block_digests`, which identifies its plugins' code.
    """

    candidate: Candidate
    seed: int
    data_fingerprint: str
    classes: tuple[str, ...]
    aspect: Aspect
    shape: InputShape
    energy_source: str
    energy_device: str
    data: DataChoice | None = None
    history: tuple[EpochRecord, ...] = ()
    preprocessing: Preprocessing = FORMAT_1_PREPROCESSING
    frame: FrameSpec | None = None
    size_accuracies: dict[int, Accuracy] = {}
    lineage: Lineage = Lineage()
    block_digests: dict[str, str] = {}

    @property
    def accuracy(self) -> Accuracy | None:
        """Validation accuracy after the last epoch, or None if it was not evaluated."""
        return self.history[-1].accuracy if self.history else None
