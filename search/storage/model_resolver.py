"""Resolves a MODEL argument to a preset, a trial, a trained directory or an ONNX file.

Every kind of reference has `candidate`, `deployment` and `path`. Files are read on first access,
so a third-party ONNX file resolves even though it has no candidate.
"""

import re
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ...blocks.config import Candidate
from ...blocks.errors import InputError, build_unknown_name_error
from ...blocks.presets import PRESETS
from ...pipelines.export.metadata import ExportMetadata
from ...pipelines.export.onnx_model import (
    is_trained_directory,
    open_model_file,
    resolve_model_file,
)
from ...pipelines.export.variants import ensure_variant
from ...pipelines.inference.options import HUB_PREFIX
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig, parse_suffix
from ...pipelines.models.metadata import METADATA_FILE, TrainingRecord
from ...pipelines.models.precision import Precision
from ...pipelines.utils.serialization import read_record
from .schema import TrialRecord
from .study_storage import STUDIES_DIRECTORY, StudyStorage

TRIAL_PATTERN = re.compile(r"(?P<study>[^/\\]+)[/\\](?P<number>\d+)(?P<suffix>:.*)?")
VARIANT_PATTERN = re.compile(r"(?P<directory>.+?)(?P<suffix>(?::\w+){1,3})")
MODEL_HINT = "MODEL may also be a trial, as STUDY/12, or an output of `train` or `export`."


class PresetModel(Struct, frozen=True):
    """A named candidate. It has no weights, so `path` raises InputError."""

    name: str
    candidate: Candidate
    deployment = AS_TRAINED

    @property
    def path(self) -> Path:
        raise InputError(
            f"The preset {self.name} has no weights yet. Run `lpsearch train {self.name} "
            "--data PATH --out DIR`, and pass that directory."
        )


class TrialModel(Struct, frozen=True):
    """A study's trial. `path` raises InputError unless it finished."""

    candidate: Candidate
    deployment: DeploymentConfig
    study: StudyStorage
    trial: TrialRecord

    @property
    def path(self) -> Path:
        study, number = self.study, self.trial.number
        if not any(score.trial == number and score.is_final for score in study.read_scores()):
            raise InputError(
                f"{study.name} has no finished model of trial {number}. "
                f"`lpsearch front {study.name}` lists the finished models, and `lpsearch train` "
                "trains any trial for the full schedule."
            )
        return ensure_variant(study.get_model_path(number), self.deployment)


class DirectoryModel(Struct, frozen=True, dict=True):
    """A directory with trained weights, as `train` writes it, or a variant of them."""

    directory: Path
    deployment: DeploymentConfig = AS_TRAINED

    @property
    def path(self) -> Path:
        return ensure_variant(self.directory, self.deployment)

    @cached_property
    def metadata(self) -> TrainingRecord:
        return read_record(self.directory / METADATA_FILE, TrainingRecord)

    @property
    def candidate(self) -> Candidate:
        return self.metadata.candidate


class OnnxModel(Struct, frozen=True, dict=True):
    """A file of any runtime. Its properties raise InputError unless lpsearch exported it."""

    path: Path

    @cached_property
    def metadata(self) -> ExportMetadata:
        return open_model_file(self.path)[1]

    @property
    def candidate(self) -> Candidate:
        return self.metadata.candidate

    @property
    def deployment(self) -> DeploymentConfig:
        return self.metadata.deployment


type ModelReference = PresetModel | TrialModel | DirectoryModel | OnnxModel


def resolve_model(name: str | Path, root: Path, *, allow_preset: bool = True) -> ModelReference:
    """Resolve `name` as a preset, else as a trial, else as a path.

    Args:
        name: A preset's name, `STUDY/12`, a directory that `train` or `export` wrote, or an ONNX
            file. A trial or a trained directory may have a suffix such as `:160px:int8`. A `Path`
            is never a preset.
        root: The directory that contains `studies/`.
        allow_preset: False lets a directory take precedence over the preset of the same name.

    Raises:
        InputError: `name` is none of these.
    """
    if allow_preset and name in PRESETS:
        return PresetModel(str(name), PRESETS[str(name)])
    if trial := resolve_trial(str(name), root):
        return trial
    if not (path := Path(name)).exists():
        if match := VARIANT_PATTERN.fullmatch(str(name)):
            if is_trained_directory(directory := Path(match["directory"])):
                return _resolve_directory_variant(directory, match["suffix"])
            if directory.exists() or match["directory"] in PRESETS:
                raise InputError(
                    f"{directory} takes no suffix {match['suffix']}. Only a trial or a directory "
                    "that `train` wrote has variants."
                )
        raise build_unknown_name_error("model", str(name), PRESETS, MODEL_HINT)
    is_trained = is_trained_directory(path)
    return DirectoryModel(path) if is_trained else OnnxModel(resolve_model_file(path))


def _resolve_directory_variant(directory: Path, suffix: str) -> DirectoryModel:
    trained_size = DirectoryModel(directory).metadata.shape.image_size
    return DirectoryModel(directory, parse_suffix(suffix).normalize(trained_size))


def resolve_trial(name: str, root: Path) -> TrialModel | None:
    """Resolve `name` as `STUDY/12[:SIZEpx][:PRECISION][:RUNTIME]` under `root`.

    Returns:
        None if `name` has another form, or is an existing path while `root` has no such study.

    Raises:
        InputError: The study, the trial number or the suffix is unknown.
    """
    if not (match := TRIAL_PATTERN.fullmatch(name)):
        return None
    is_path = Path(name).exists() or Path(match["study"], match["number"]).exists()
    if is_path and not (root / STUDIES_DIRECTORY / match["study"]).exists():
        return None
    deployment = parse_suffix(match["suffix"] or "")
    study, number = StudyStorage.find(root, match["study"]), int(match["number"])
    if number >= len(trials := study.read_trials()):
        raise InputError(f"{study.name} has no trial {number}. See `lpsearch front --all`.")
    candidate = trials[number].candidate
    deployment = deployment.normalize(candidate.architecture.image_size)
    return TrialModel(candidate, deployment, study, trials[number])


def find_model(name: str | Path, root: Path = Path()) -> Path:
    """Return the path of a trained model: a directory with its weights, or a model file.

    A variant that does not exist yet is built: see `ensure_variant`. `hf:NAME` stays as it is.

    Args:
        name: A MODEL argument. An existing path takes precedence over a preset.
        root: The directory that contains `studies/`.

    Raises:
        InputError: `name` is unknown, a preset or an unfinished trial.
    """
    if str(name).startswith(HUB_PREFIX):
        return Path(name)
    return resolve_model(name, root, allow_preset=not Path(name).exists()).path


def resolve_trainable_model(name: str | Path, root: Path, usage: str) -> ModelReference:
    """Like `resolve_model`, for a model whose candidate is to be trained. It needs no weights.

    Raises:
        InputError: `name` is unknown, or is quantized, which training would not reproduce. That
            message suggests `usage`, with the fp32 model in place of `{}`.
    """
    model = resolve_model(name, root)
    if (precision := model.deployment.precision) == Precision.FP32:
        return model
    fp32_name = "STUDY/TRIAL" if isinstance(model, OnnxModel) else str(name).partition(":int8")[0]
    raise InputError(
        f"{name} is an {precision.upper()} model, but training produces only fp32 models. "
        f"Name the trial that it was quantized from: `{usage.format(fp32_name)}`."
    )


def get_training_candidate(model: ModelReference) -> Candidate:
    """Return the candidate that reproduces `model` from new weights.

    It has the input size of a variant, and the epochs of a trial together with its ancestors'.
    """
    architecture, recipe = model.candidate.architecture, model.candidate.recipe
    if isinstance(model, TrialModel):
        recipe = replace(recipe, epochs=model.study.count_lineage_epochs(model.trial.number))
    size = model.deployment.input_size or architecture.image_size
    return Candidate(replace(architecture, image_size=size), recipe)


def has_explicit_flip(model: ModelReference) -> bool:
    """Return whether the `flip` of `model` was sampled or set, rather than left at its default."""
    is_sampled = isinstance(model, TrialModel) and "flip" in model.trial.choices
    return is_sampled or model.candidate.recipe.flip != Candidate().recipe.flip
