"""The settings of a command, from flags, a `--config` file or Python."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from ...blocks.config import Choice
from ...blocks.errors import InputError
from ...pipelines.data.config import DataChoice
from ...pipelines.data.frame_spec import FrameSize
from ...pipelines.energy import TargetSettings
from ...pipelines.inference.options import DEFAULT_OPTIONS, ModelOptions
from .constraints import Limits
from .search_space import Axes

DEFAULT_SECONDS = 3600
DEMO_SECONDS = 260


class Changes(Struct, frozen=True, forbid_unknown_fields=True):
    """A user-defined ablation. In a row's overrides, the key `from` names its parent row."""

    changes: dict[str, dict[str, Choice]]  # the overrides of each row, by row name
    baseline: str | dict[str, Choice] | None = None  # MODEL or overrides; None: paper's rows
    cumulative: bool = False  # whether a row's default parent is the previous row, not the baseline


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a `--config` file."""

    plugins: tuple[str, ...] = ()  # Python files that add blocks
    space: Axes = field(default_factory=dict)  # replace the space's axes of the same name
    set: dict[str, Choice] = field(default_factory=dict)  # overrides for every candidate
    ablation: Changes | None = None
    file: str | None = None  # the path that it was read from


def read_config(path: str | Path) -> Config:
    """Read the YAML file at `path`, and resolve its plugin paths relative to that file.

    Raises:
        InputError: The file is unreadable or does not match `Config`.
    """
    try:
        config = msgspec.yaml.decode(Path(path).read_bytes(), type=Config | None, strict=False)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"Can't use {path} as --config: {error}. Valid keys are `plugins` (a list of files), "
            "`space` (a list of values per hyperparameter), `set` (one value per hyperparameter) "
            "and `ablation` (`baseline`, `cumulative`, and `changes` with each row's overrides)."
        ) from error
    config = config or Config()  # an empty file decodes to None
    plugins = tuple(str(Path(path).parent.absolute() / plugin) for plugin in config.plugins)
    return msgspec.structs.replace(config, plugins=plugins, file=str(path))


class Settings(Struct, frozen=True, kw_only=True):
    """Settings shared by all commands that train or measure.

    A field that is None is derived from the dataset, the budget and the machine.
    """

    data: DataChoice | None = None  # None: the synthetic dataset
    epochs: int | None = None
    image_size: int | None = None
    seed: int = 0
    from_scratch: bool = False
    device: str | None = None
    target: TargetSettings | None = None
    frame_size: FrameSize | None = None  # of the frame that `frame_mj` and the limits apply to
    config: Config = field(default_factory=Config)
    root: Path = Path()  # contains studies/ and mlflow.db
    init: str | Path | None = None  # the MODEL whose weights to start from
    unlabeled: tuple[str | Path, ...] = ()  # images, videos and directories for the teacher
    teacher: str | Path | None = None  # the MODEL that labels them; None trains one
    classes: tuple[str, ...] | None = None  # those of the teacher to learn, if there is no `data`
    baselines: tuple[str | Path, ...] = ()  # ONNX detectors to compare a study with
    model_options: ModelOptions = DEFAULT_OPTIONS  # for `teacher`, `baselines` and measured files

    def __post_init__(self) -> None:
        for name in "unlabeled", "baselines":
            if isinstance(value := getattr(self, name), str | Path):
                msgspec.structs.force_setattr(self, name, (value,))

    @property
    def is_synthetic(self) -> bool:
        """Whether there are no images of the user's, so that the synthetic dataset is used."""
        return not (self.data or self.unlabeled)

    @property
    def fixed(self) -> dict[str, Choice]:
        """The overrides that apply to every candidate. Flags take precedence over `config.set`."""
        flags = {
            "epochs": self.epochs,
            "image_size": self.image_size,
            "pretrained": False if self.from_scratch else None,
        }
        return self.config.set | {key: value for key, value in flags.items() if value is not None}


class StudySettings(Settings, frozen=True, kw_only=True):
    """Settings of a study or an ablation."""

    name: str | None = None
    space: str = "wide"
    seconds: float | None = None  # total over all runs; defaults to an hour unless `trials` is set
    trials: int | None = None
    limits: Limits = field(default_factory=Limits)  # overrides of the study's stored limits
    precision: Literal["auto", "fp32", "int8"] = "auto"  # auto: the cheaper one on the target
    workers: int | None = None
    ray: str | None = None  # the address of a Ray cluster to train on
    # By class name, the recall that a recommended model must reach. None keeps the stored values.
    min_recall: dict[str, float] | None = None

    @property
    def default_seconds(self) -> float:
        """The time budget if the user sets none. It is shorter for the synthetic dataset."""
        return DEMO_SECONDS if self.is_synthetic else DEFAULT_SECONDS
