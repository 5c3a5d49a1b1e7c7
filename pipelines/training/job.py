"""The jobs that workers run: resumable training of a candidate, and timing of its training step."""

import functools
import itertools
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from msgspec import Struct
from msgspec.structs import replace

from ...blocks.config import Candidate
from ...blocks.errors import InputError
from ...blocks.plugins import check_block_digests, get_block_digests
from ..data.config import DataChoice
from ..data.frame_spec import FrameSpec
from ..data.image_cache import CachedDataset
from ..data.input_shape import InputShape, compute_input_shape
from ..data.membership import MEMBERSHIP_FILE
from ..energy import TargetSettings, open_meter
from ..evaluation.evaluator import Network, evaluate_network
from ..evaluation.results import Accuracy
from ..models.device import ComputeDevice
from ..models.metadata import METADATA_FILE, EpochRecord, Lineage, TrainingRecord
from ..models.serialization import read_tensors, save_model
from ..models.torch_network import wrap_torch_network
from ..utils.filesystem import atomic_write, remove_temporary_files
from ..utils.system import get_core_count
from .checkpoint import CHECKPOINT_FILE, Checkpointer, read_metadata, read_training_record
from .memory import limit_batch_size, retry_on_out_of_memory
from .monitor import TrainingMonitor, UsageTracker
from .trainer import Trainer

MAX_FIRST_STEP_SLOWDOWN = 3  # on a CPU, relative to later steps
TIMING_SECONDS = 0.3  # timing stops once the steps after warm-up have taken this long
MAX_CURVE_POINTS = 8
TRAIN_TO_EVAL_RATIO = 40  # in images; limits evaluation to a few percent of the training time

type EpochCallback = Callable[[TrainingRecord], None]


class TrainingJob(Struct, frozen=True):
    """The arguments of `run_training_job`.

    Attributes:
        candidate: The hyperparameters.
        seed: Seed of the initialization and the augmentation.
        data: The dataset, cached at the candidate's image size.
        output_directory: Receives the checkpoint and the trained model.
        device: A name from `select_device`.
        until_epoch: The epoch after which to stop. None trains the recipe's full schedule. The
            learning rate always follows the full schedule, so a later job can continue the run.
        jobs_per_device: Number of concurrent jobs on the device, which share its measured energy.
        target: The target's settings, whose power log may also cover the training device.
        data_source: Location of the dataset, stored with the model.
        frame: The source frame, stored with the model for later end-to-end measurements.
        micro_batch_count: Minimum number of micro-batches per batch. It grows if memory runs out.
        scores_full_curve: Whether to evaluate up to `MAX_CURVE_POINTS` epochs regardless of cost.
        scores_sizes: Whether to evaluate the final weights at each smaller size that the recipe
            trains for. The validation split must be cached at those.
        parent_weights: The weights file of a model to inherit from. See `inherit_weights`.
        parent_classes: That model's class names. The default is those of `data`.
        lineage: Stored with the model.
    """

    candidate: Candidate
    seed: int
    data: CachedDataset
    output_directory: Path
    device: str
    until_epoch: int | None = None
    jobs_per_device: int = 1
    target: TargetSettings = TargetSettings()
    data_source: DataChoice | None = None
    frame: FrameSpec | None = None
    micro_batch_count: int = 1
    scores_full_curve: bool = False
    scores_sizes: bool = False
    parent_weights: Path | None = None
    parent_classes: tuple[str, ...] | None = None
    lineage: Lineage = Lineage()


def run_training_job(
    job: TrainingJob, monitor: TrainingMonitor | None = None, on_epoch: EpochCallback | None = None
) -> TrainingRecord:
    """Train a candidate, resuming from the checkpoint in the output directory if there is one.

    At the end of the full schedule, the model's files replace the checkpoint.

    Args:
        job: What to train, where and for how long.
        monitor: Receives the progress after each step, and can pause training.
        on_epoch: Receives the record after each epoch.

    Returns:
        The record of all epochs so far. The epoch at which a job stops is always evaluated.

    Raises:
        InputError: If the output directory contains a different run or an unreadable checkpoint.
        FloatingPointError: If training diverges.
        MemoryError: If even the smallest micro-batch does not fit in memory.
    """
    directory = job.output_directory
    if record := read_training_record(directory):
        _check_same_run(record, job)
    remove_temporary_files(directory)
    if not (record and (directory / METADATA_FILE).exists()):
        metadata = read_metadata(directory)
        count = max(job.micro_batch_count, metadata.micro_batch_count if metadata else 1)
        train = functools.partial(_train_from_checkpoint, job, monitor, on_epoch)
        with _use_thread_count(metadata.thread_count if metadata else torch.get_num_threads()):
            record = retry_on_out_of_memory(train, job.candidate.recipe.batch_size, count)
    if (directory / METADATA_FILE).exists():
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    return record


@contextmanager
def _use_thread_count(thread_count: int) -> Iterator[None]:
    """Temporarily give torch `thread_count` threads, unless this machine has fewer cores."""
    previous_count = torch.get_num_threads()
    if thread_count == previous_count or thread_count > get_core_count():
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _train_from_checkpoint(
    job: TrainingJob,
    monitor: TrainingMonitor | None,
    on_epoch: EpochCallback | None,
    micro_batch_count: int,
) -> TrainingRecord:
    directory, recipe = job.output_directory, job.candidate.recipe
    compute = ComputeDevice(job.device)
    last_epoch, saved = job.until_epoch or recipe.epochs, read_training_record(directory)
    trainer = Trainer(
        job.candidate,
        job.seed,
        job.data,
        compute,
        fetch_weights=not (saved or job.parent_weights),
        micro_batch_count=micro_batch_count,
    )
    validation = job.data.open_split("val", trainer.shape.image_size)
    network = wrap_torch_network(trainer.detector, compute)
    if micro_batch_count > 1:
        network = limit_batch_size(network, recipe.batch_size // micro_batch_count)
    eval_epochs = _select_eval_epochs(job, len(trainer.data_loader.split), len(validation))
    checkpointer = Checkpointer(directory, trainer)
    if not (saved and (directory / MEMBERSHIP_FILE).exists()):
        with atomic_write(directory / MEMBERSHIP_FILE, durable=True) as temporary_path:
            shutil.copyfile(job.data.membership_file, temporary_path)
    if saved:
        trainer.load_state_dict(read_tensors(directory / CHECKPOINT_FILE))
        saved = replace(saved, data=job.data_source or saved.data)  # the dataset may have moved
    elif job.parent_weights:
        classes = job.data.classes, job.parent_classes or job.data.classes
        trainer.detector.inherit_weights(read_tensors(job.parent_weights), *classes)

    with open_meter(compute.meter_address, *job.target.get_training_power_log(job.device)) as meter:
        usage = UsageTracker(meter, compute, job.jobs_per_device)
        record = saved or _create_record(job, trainer.shape, usage.source, meter.device)
        if record.history:
            record = _add_energy_source(record, usage.source, meter.device)
            usage.set_totals(record.history[-1].train_seconds, record.history[-1].train_energy_j)
        for epoch in range(len(record.history) + 1, last_epoch + 1):
            for step in trainer.run_epoch(epoch - 1):
                epochs_done = step / trainer.data_loader.steps_per_epoch
                if monitor and not monitor.report_progress(epochs_done):
                    with usage.pause():
                        monitor.wait_until_resumed()
            with usage.pause() as (seconds, joules):
                loss, accuracy = trainer.get_epoch_loss(), None
                if epoch in eval_epochs:
                    trainer.update_batch_norm_statistics(epoch - 1)
                    trainer.check_weights()
                    accuracy = evaluate_network(network, trainer.shape, validation)
                history = *record.history, EpochRecord(loss, seconds, joules, accuracy)
                record = replace(record, history=history)
                if on_epoch:
                    on_epoch(record)
                if epoch == recipe.epochs:
                    record = replace(record, size_accuracies=_score_sizes(job, trainer, network))
                    save_model(directory, trainer.detector, record)
                else:
                    checkpointer.save_if_due(record, force=epoch == last_epoch)
    return record


def _score_sizes(job: TrainingJob, trainer: Trainer, network: Network) -> dict[int, Accuracy]:
    sizes = trainer.smaller_sizes if job.scores_sizes else []
    shapes = (compute_input_shape(size, job.data.aspect, trainer.size_multiple) for size in sizes)
    return {
        shape.image_size: evaluate_network(
            network, shape, job.data.open_split("val", shape.image_size)
        )
        for shape in shapes
    }


def _select_eval_epochs(job: TrainingJob, train_count: int, val_count: int) -> set[int]:
    """Return the job's last epoch, and regular earlier ones over half an interval before it."""
    epochs, last_epoch = job.candidate.recipe.epochs, job.until_epoch or job.candidate.recipe.epochs
    min_interval = 0 if job.scores_full_curve else TRAIN_TO_EVAL_RATIO * val_count / train_count
    interval = math.ceil(max(min_interval, epochs / MAX_CURVE_POINTS))
    return {*range(interval, last_epoch - interval // 2, interval), last_epoch}


def _create_record(job: TrainingJob, shape: InputShape, source: str, device: str) -> TrainingRecord:
    return TrainingRecord(
        candidate=job.candidate,
        seed=job.seed,
        data_fingerprint=job.data.fingerprint,
        classes=job.data.classes,
        aspect=job.data.aspect,
        shape=shape,
        energy_source=source,
        energy_device=device,
        data=job.data_source,
        preprocessing=job.data.preprocessing,
        frame=job.frame,
        lineage=job.lineage,
        block_digests=get_block_digests(job.candidate),
    )


def _add_energy_source(record: TrainingRecord, source: str, device: str) -> TrainingRecord:
    """Add the meter of a resumed run. The total energy is an estimate if any part of it is."""

    def join_names(names: str, name: str) -> str:
        return names if name in names.split(" and ") else f"{names} and {name}"

    is_estimate = "estimate" in (record.energy_source, source)
    source = "estimate" if is_estimate else join_names(record.energy_source, source)
    device = join_names(record.energy_device, device)
    return replace(record, energy_source=source, energy_device=device)


def _check_same_run(record: TrainingRecord, job: TrainingJob) -> None:
    old = record.candidate.config | {"seed": record.seed, "data": record.data_fingerprint}
    new = job.candidate.config | {"seed": job.seed, "data": job.data.fingerprint}
    old, new = old | record.lineage.identity, new | job.lineage.identity
    if changes := [f"{key} {old[key]}, not {new[key]}" for key in new if old[key] != new[key]]:
        raise InputError(
            f"{job.output_directory} contains another training run, with {'; '.join(changes)}. "
            "Choose another --out, or delete that directory."
        )
    check_block_digests(record.block_digests, job.output_directory)


def measure_seconds_per_image(
    candidate: Candidate,
    data: CachedDataset,
    device: str,
    max_seconds_per_image: float = math.inf,
    micro_batch_count: int = 1,
) -> float:
    """Time a few training steps on randomly initialized weights.

    Args:
        candidate: The hyperparameters.
        data: The dataset, cached at the candidate's image size.
        device: A name from `select_device`.
        max_seconds_per_image: Except on CUDA, if the first step shows that this limit will be
            exceeded, that step's time is returned without further steps.
        micro_batch_count: Minimum number of micro-batches per batch.

    Returns:
        The median step time after warm-up, in seconds per image.

    Raises:
        MemoryError: If even the smallest micro-batch does not fit in memory.
    """
    compute, batch_size = ComputeDevice(device), candidate.recipe.batch_size
    warm_up_count, max_timed_count = (5, 20) if compute.is_cuda else (1, 5)

    def time_steps(count: int) -> float:
        trainer = Trainer(candidate, 0, data, compute, fetch_weights=False, micro_batch_count=count)
        trainer.data_loader.use_mean_scale()
        steps = itertools.chain.from_iterable(map(trainer.run_epoch, itertools.count()))
        durations: list[float] = []
        for index in range(warm_up_count + max_timed_count):
            # The first step after warm-up is still slow, so at least two are timed.
            if index >= warm_up_count + 2 and sum(durations[warm_up_count:]) >= TIMING_SECONDS:
                break
            start = time.perf_counter()
            next(steps)
            compute.synchronize()
            durations.append(time.perf_counter() - start)
            first = durations[0] / batch_size
            if not compute.is_cuda and first > MAX_FIRST_STEP_SLOWDOWN * max_seconds_per_image:
                return first
        return statistics.median_low(durations[warm_up_count:]) / batch_size

    return retry_on_out_of_memory(time_steps, batch_size, micro_batch_count)
