"""The records in a study's directory. Their field names are part of the stored format."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from ...blocks.config import Candidate, Choice
from ...pipelines.data.config import FORMAT_1_PREPROCESSING, DataChoice, Preprocessing
from ...pipelines.data.frame_spec import FrameSpec
from ...pipelines.data.input_shape import Aspect
from ...pipelines.energy import TargetInfo
from ...pipelines.evaluation.results import Accuracy, Assessment
from ...pipelines.inference.options import ThirdPartySpec
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.metadata import Lineage, TrainingRecord
from ...pipelines.models.precision import Precision
from ...pipelines.profiling.measurement import GraphSpec, Measurement
from ...pipelines.runtimes.registry import Runtime
from ..config.policy import FIXED_TRIALS, SEARCH, StudyPolicy
from ..config.search_space import Axes, SearchSpace

StudyKind = Literal["study", "ablation"]


class Plan(Struct, frozen=True):
    """The configuration of a study, fixed by its first run."""

    kind: StudyKind
    created_at: float
    resume_keys: dict[str, object] = field(name="asked")  # must match for a run to resume
    requested_axes: Axes = field(name="asked_axes")
    data: DataChoice
    synthetic: bool
    classes: tuple[str, ...]
    aspect: Aspect
    space: SearchSpace  # includes the planned epochs and image sizes
    seed: int
    target: TargetInfo
    config: str | None = None  # the --config file with its plugins, for suggested commands
    preprocessing: Preprocessing = FORMAT_1_PREPROCESSING
    flip_note: str | None = None  # why flips are on or off, if lpsearch decided
    precision: Precision | None = None  # None deploys each variant in the cheaper one
    lineage: Lineage = Lineage()

    @property
    def policy(self) -> StudyPolicy:
        return SEARCH if self.kind == "study" else FIXED_TRIALS

    def get_graph_spec(self, candidate: Candidate, input_size: int | None = None) -> GraphSpec:
        """Return the graph of `candidate` for this study's data, at its own or another size."""
        return GraphSpec(candidate.architecture, len(self.classes), self.aspect).resize(input_size)


class TrialRecord(Struct, frozen=True):
    """A candidate that the study accepted as a trial."""

    number: int
    candidate: Candidate
    choices: dict[str, Choice]  # as sampled, before normalization removed the inapplicable ones
    seed: int
    row: str | None = None  # set for a fixed trial, which always gets the full schedule
    created_at: float = 0.0
    parent: int | None = None  # the number of the trial whose weights it starts from


class ScoreRecord(Struct, frozen=True):
    """A trial's validation accuracy at a rung or at the end of the full schedule, or a variant's.

    The fp32 accuracies at other input sizes have no records of their own: `training` has them.
    """

    trial: int
    dtype: Precision
    accuracy: Accuracy
    training: TrainingRecord
    input_size: int | None = None  # as in `DeploymentConfig`
    runtime: Runtime = Runtime.ONNX_RUNTIME

    @property
    def deployment(self) -> DeploymentConfig:
        return DeploymentConfig(self.input_size, self.dtype, self.runtime)

    def expand_sizes(self) -> list[ScoreRecord]:
        """Return this record, and if it is a trial's, one for each other size in `training`."""
        sizes = self.training.size_accuracies if self.deployment == AS_TRAINED else {}
        return [self, *(replace(self, accuracy=a, input_size=size) for size, a in sizes.items())]

    @property
    def epochs(self) -> int:
        return len(self.training.history)

    @property
    def is_final(self) -> bool:
        """Whether the trial had completed the full schedule."""
        return self.epochs == self.training.candidate.recipe.epochs


class AssessmentRecord(Struct, frozen=True):
    """The detailed evaluation on one split of a model on the Pareto front."""

    trial: int
    dtype: Precision
    split: str
    assessment: Assessment
    input_size: int | None = None  # as in `DeploymentConfig`
    runtime: Runtime = Runtime.ONNX_RUNTIME

    @property
    def deployment(self) -> DeploymentConfig:
        return DeploymentConfig(self.input_size, self.dtype, self.runtime)


class BaselineRecord(Struct, frozen=True):
    """A detector of the user's, from `--baseline`, and its scores by split."""

    name: str
    digest: str
    spec: ThirdPartySpec | None  # None for a file that lpsearch exported
    input_size: int
    params: int
    gflops: float
    dtype: Precision
    assessments: dict[str, Assessment]

    @property
    def scored_classes(self) -> list[str]:
        """The classes that it has, and that have validation boxes."""
        return [accuracy.name for accuracy in self.assessments["val"].classes if accuracy.boxes]

    @property
    def key(self) -> MeasurementKey:
        return MeasurementKey(None, baseline=self.digest)


class FailureRecord(Struct, frozen=True):
    """The error that ended a trial."""

    trial: int
    cause: str
    began_training: bool
    transient: bool = False  # caused by the machine, so the next run retries the trial
    block_digests: dict[str, str] = {}  # the next run also retries it if these have changed


class MeasurementKey(Struct, frozen=True):
    """Identifies what was measured. `trial` is set only if the cost depends on the weights.

    An INT8 key without `trial` stands for random weights, which predict the cost before training.
    """

    graph: GraphSpec | None  # None for a baseline
    dtype: Precision = Precision.FP32
    end_to_end: bool = False  # on real images, with decoding, resizing and NMS
    trial: int | None = None
    frame: FrameSpec | None = None  # from this decoded frame to boxes: resizing, network and NMS
    baseline: str | None = None  # the digest of a `BaselineRecord`


class MeasurementRecord(Struct, frozen=True):
    """One latency and energy measurement."""

    key: MeasurementKey = field(name="subject")
    measurement: Measurement
