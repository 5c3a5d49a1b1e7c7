"""The export bundle: the model's files, its model card and a standalone inference script."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ...blocks.errors import InputError, get_registered
from ..data.config import DataChoice
from ..data.image_cache import CachedDataset
from ..data.membership import read_membership
from ..evaluation.operating_points import describe_missed_classes
from ..models.deployment import AS_TRAINED
from ..models.precision import Precision
from ..runtimes.registry import RUNTIMES, Runtime, get_file_runtime, list_model_files
from ..utils.output_directory import find_generated_files, open_output_directory
from .costs import ExportCost, measure_export
from .formats import EXPORT_FORMATS, RAW_FORMAT
from .metadata import ExportMetadata, encode_metadata
from .model_card import render_model_card
from .onnx_model import (
    ONNX_FILE,
    find_source_directory,
    is_trained_directory,
    open_model_file,
    read_onnx_properties,
    resolve_model_file,
    save_onnx_model,
    wrap_onnx_session,
)
from .script import assemble_script
from .thresholds import assess_export
from .variants import ensure_variant, load_training_data
from .verification import VerificationResult, judge_quantization, verify_export

CARD_FILE, SCRIPT_FILE = "README.md", "detect.py"
MAX_ASSESSED_IMAGE_COUNT = 1_000


class Export(Struct, frozen=True):
    """The result of `export_model`. Its field names are the keys of `lpsearch export --json`."""

    files: tuple[str, ...]
    description: ExportMetadata
    check: VerificationResult | None  # None for a model without its PyTorch weights
    cost: ExportCost | None  # None if the meter failed
    verdict: str | None  # whether an INT8 model is accurate enough to deploy
    warning: str | None = None  # such as the classes that the model never detects


def export_model(
    model: Path,
    output_directory: Path,
    data: DataChoice | None = None,
    *,
    format: str | None = None,
    min_recall: Mapping[str, float] | None = None,
    cost: ExportCost | None = None,
) -> Export:
    """Verify a model against PyTorch, and write its files, `README.md` and `detect.py`.

    Args:
        model: A trained directory, an export directory or a model file from lpsearch.
        output_directory: The destination of the files.
        data: The images for verification. Defaults to the model's training data, which a
            conversion and `min_recall` need too: pass it here if it has moved.
        format: A key of `EXPORT_FORMATS`. The default is that of `model`, or else "onnx".
        min_recall: By class name, the validation recall that the class's threshold must reach.
        cost: The measurement for the model card. The default is one on this machine's CPU.

    Raises:
        InputError: The graph differs from PyTorch or cannot be converted, there are no images to
            verify it on, or a file that lpsearch did not write would be overwritten.
    """
    runtime = format and get_registered("--format", format, EXPORT_FORMATS)
    with (
        open_output_directory(output_directory, (CARD_FILE, SCRIPT_FILE)) as writer,
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        path, source = _stage_model(model, runtime or None, data, Path(scratch_directory))
        if format == RAW_FORMAT:
            _cut_to_raw_graph(path)
        session, metadata = open_model_file(path)
        names = [*(file.name for file in list_model_files(path)), CARD_FILE, SCRIPT_FILE]
        for name in names:
            writer.check_overwrite(output_directory / name)
        _check_no_other_runtime(output_directory, path.name)
        if format == "onnx" and _is_raw(session):
            raise InputError(f"{model} is a raw graph. Pass its trial or trained directory.")
        network = wrap_onnx_session(session)
        check = source and verify_export(network, metadata.shape, source, data)
        if metadata.dtype == Precision.FP32 and check and not check.is_within_tolerance:
            raise InputError(
                f"In {metadata.runtime}, {model} differs from PyTorch by {check.box_error_px:.2g} "
                f"pixels and {check.score_error:.2g} in score, so nothing was written. A block "
                "with data-dependent control flow cannot be traced: change it, or choose another."
            )
        verdict = judge_quantization(metadata, source)
        classes = ()
        if min_recall is not None and (min_recall or metadata.class_min_scores):
            directory = _require_source(model, source, "--min-recall")
            validation = load_training_data(directory, metadata.deployment, data)
            metadata, classes = assess_export(network, metadata, validation, min_recall)
            _rewrite_metadata(path, metadata)
        elif source and (validation := _load_small_validation(source, metadata, data)):
            _, classes = assess_export(network, metadata, validation, None)
        cost = cost or measure_export(path, metadata)
        card = render_model_card(metadata, check, cost, verdict, _is_raw(session), classes)
        path.with_name(CARD_FILE).write_bytes(card.encode())
        path.with_name(SCRIPT_FILE).write_bytes(assemble_script(metadata.runtime).encode())
        for name in names:
            with writer.write_file(output_directory / name) as temporary_path:
                temporary_path.write_bytes(path.with_name(name).read_bytes())
    files = tuple(str(output_directory / name) for name in names)
    return Export(files, metadata, check, cost, verdict, describe_missed_classes(classes))


def _load_small_validation(
    source: Path, metadata: ExportMetadata, data: DataChoice | None
) -> CachedDataset | None:
    """Return the dataset of `source`, unless it is unavailable or slow to score."""
    membership = read_membership(source)
    if membership and membership.image_counts["val"] <= MAX_ASSESSED_IMAGE_COUNT:
        with suppress(InputError):
            return load_training_data(source, metadata.deployment, data)
    return None


def _stage_model(
    model: Path, runtime: Runtime | None, data: DataChoice | None, directory: Path
) -> tuple[Path, Path | None]:
    """Put the files of `model` for `runtime` in `directory`.

    Returns:
        The file that the runtime opens, and the trained directory if there is one.
    """
    if is_trained_directory(model):
        path, source, deployment = None, model, AS_TRAINED
    else:
        metadata = open_model_file(path := resolve_model_file(model))[1]
        source, deployment = find_source_directory(path, metadata), metadata.deployment
    if runtime not in (None, deployment.runtime):
        source = _require_source(model, source, f"Conversion for {runtime}")
        path = ensure_variant(source, replace(deployment, runtime=runtime), moved_data=data)
    if path is None or path.is_dir():
        from .onnx_exporter import write_trained_onnx

        # Bypass the ONNX cache, whose key does not cover the modules that plugins import.
        write_trained_onnx(path or model, directory / ONNX_FILE)
        return directory / ONNX_FILE, source
    if get_file_runtime(path) == Runtime.ONNX_RUNTIME:
        return path.copy(directory / ONNX_FILE), source
    for file in list_model_files(path):
        file.copy_into(directory)
    return directory / path.name, source


def _check_no_other_runtime(directory: Path, model_file: str) -> None:
    """Raise `InputError` if an earlier export would be left with another model's weights."""
    others = (directory / s.model_file for s in RUNTIMES.values() if s.model_file != model_file)
    for path in find_generated_files(others):
        raise InputError(f"{path} is an export for another runtime. Choose another --out.")


def _require_source(model: Path, source: Path | None, operation: str) -> Path:
    if not source:
        raise InputError(
            f"{operation} needs the weights and the dataset of {model}. "
            "Pass its trial or the directory that `train` wrote."
        )
    return source


def _is_raw(session: object) -> bool:
    return getattr(session, "is_raw", False)


def _cut_to_raw_graph(path: Path) -> None:
    import onnx

    from .converters.conversion import require_head_description
    from .converters.raw_graph import extract_raw_graph

    session, metadata = open_model_file(path)
    if metadata.dtype != Precision.FP32:
        raise InputError(
            f"--format {RAW_FORMAT} takes an fp32 model, as an accelerator's compiler quantizes "
            "it. Name the model without :int8."
        )
    if not _is_raw(session):
        require_head_description(properties := read_onnx_properties(onnx.load(path)), RAW_FORMAT)
        onnx.helper.set_model_props(raw_model := extract_raw_graph(path), properties)
        save_onnx_model(raw_model, metadata, None, path)


def _rewrite_metadata(path: Path, metadata: ExportMetadata) -> None:
    import onnx

    from .converters.conversion import write_properties

    if metadata.runtime == Runtime.ONNX_RUNTIME:
        save_onnx_model(onnx.load(path), metadata, None, path)
    else:
        properties = open_model_file(path)[0].get_modelmeta().custom_metadata_map
        write_properties(path.parent, properties | encode_metadata(metadata))
