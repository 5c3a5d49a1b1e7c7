"""Writes synthetic study records without training."""

import math
import random
import time

from msgspec.structs import replace

from lpsearch.blocks.config import Architecture, Candidate, Recipe
from lpsearch.blocks.overrides import apply_overrides
from lpsearch.pipelines.data.config import DataChoice
from lpsearch.pipelines.data.input_shape import SQUARE, InputShape
from lpsearch.pipelines.energy import Reading, TargetInfo
from lpsearch.pipelines.evaluation.results import (
    CURVE_RECALLS,
    Accuracy,
    Assessment,
    ClassAccuracy,
    EmptyImageErrors,
    PredictedBox,
    SampleDetections,
    SizeAccuracy,
)
from lpsearch.pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from lpsearch.pipelines.models.metadata import (
    METADATA_FILE,
    WEIGHTS_FILE,
    EpochRecord,
    TrainingRecord,
)
from lpsearch.pipelines.models.precision import Precision
from lpsearch.pipelines.profiling.measurement import Measurement
from lpsearch.pipelines.utils.serialization import write_record
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.storage.schema import (
    AssessmentRecord,
    FailureRecord,
    MeasurementRecord,
    Plan,
    ScoreRecord,
)
from lpsearch.search.storage.study_storage import StudyStorage

EPOCHS = 4
TARGET = TargetInfo("cpu", "Made-up CPU", "cpu", 1, "estimate")


class StudyFactory:
    def __init__(
        self,
        root,
        name="made-up",
        target=TARGET,
        axes=None,
        classes=("a",),
        kind="study",
        precision=None,
    ):
        self.storage = StudyStorage(root, name)
        space = SearchSpace({"epochs": (EPOCHS,), "image_size": (96,)} | (axes or {}))
        data = DataChoice("none")
        keys = {"data": "fingerprint"}
        plan = Plan(kind, time.time(), keys, {}, data, True, classes, SQUARE, space, 0, target)
        self.storage.write_plan(replace(plan, precision=precision and Precision(precision)))

    def add_trial(self, row=None):
        """Add an unscored trial with a unique graph, and return its number."""
        architecture = Architecture(image_size=96 + len(self.storage.read_trials()))
        return self.storage.add_trial(
            Candidate(architecture, Recipe(epochs=EPOCHS)), {}, row
        ).number

    def add_trial_with_choices(self, row=None, seed=None, parent=None, **choices):
        """Add an unscored trial with `choices`, and return its number."""
        candidate = apply_overrides(Candidate(), {"epochs": EPOCHS, "image_size": 96} | choices)
        return self.storage.add_trial(candidate, choices, row, seed, parent).number

    def add_continuation(self, parent, epochs=EPOCHS):
        """Add an unscored trial that trains `parent` for `epochs` more, and return its number."""
        candidate = apply_overrides(
            self.storage.read_trials()[parent].candidate, {"epochs": epochs}
        )
        return self.storage.add_trial(candidate, {}, parent=parent).number

    def add_scored_trial(self, energy_mj, map50_95, trial=None, dtype="fp32", epochs=None):
        """With fewer `epochs` than its schedule, the trial is pruned."""
        trial = self.add_trial() if trial is None else trial
        if dtype != "fp32":
            self.add_variant(trial, energy_mj, map50_95, dtype=dtype)
            return trial
        record, classes = self.storage.read_trials()[trial], self.storage.plan.classes
        epochs = epochs or record.candidate.recipe.epochs
        self.add_measurement(trial, energy_mj)
        history = tuple(
            EpochRecord(
                1 / epoch, 2.0 * epoch, 7.0 * epoch, _make_accuracy(map50_95 * epoch / epochs)
            )
            for epoch in range(1, epochs + 1)
        )
        shape = InputShape(96, 96, 96)
        training = TrainingRecord(
            record.candidate, record.seed, "", classes, SQUARE, shape, "rapl", "CPU", None, history
        )
        score = ScoreRecord(trial, Precision.FP32, _make_accuracy(map50_95), training)
        if score.is_final:
            directory = self.storage.get_model_path(trial)
            write_record(directory / METADATA_FILE, training)
            (directory / WEIGHTS_FILE).write_text(f"fp32 weights of {trial}")
        self.storage.add_score(score)
        return trial

    def add_variant(self, trial, energy_mj, map50_95, input_size=None, dtype="fp32", has_file=True):
        """Score and measure a variant of the complete `trial`. `has_file` writes its ONNX file."""
        deployment = DeploymentConfig(input_size, Precision(dtype))
        score, accuracy = self.storage.find_final_score(trial, AS_TRAINED), _make_accuracy(map50_95)
        if dtype == "fp32":
            sizes = score.training.size_accuracies | {input_size: accuracy}
            score = replace(score, training=replace(score.training, size_accuracies=sizes))
        else:
            score = ScoreRecord(trial, deployment.precision, accuracy, score.training, input_size)
        self.storage.add_score(score)
        self.add_measurement(trial, energy_mj, dtype, input_size=input_size)
        if has_file:
            self.storage.get_model_path(trial, deployment).write_text(f"{dtype} weights of {trial}")

    def add_size_curve(self, trial, energy_mj, map50_95, sizes, dtypes=("fp32", "int8")):
        """Complete `trial`, and add its variants at the trained size and at the smaller `sizes`.

        Energy is proportional to the input's area. INT8 takes 45% of it and loses 2% of the score.
        """
        self.add_scored_trial(energy_mj, map50_95, trial)
        trained_size = self.storage.read_trials()[trial].candidate.architecture.image_size
        for size in None, *sizes:
            scale = (size or trained_size) / trained_size
            energy, score = energy_mj * scale**2, map50_95 * (1 - (1 - scale) ** 2.5)
            if size and "fp32" in dtypes:
                self.add_variant(trial, energy, score, size)
            if "int8" in dtypes:
                self.add_variant(trial, 0.45 * energy, 0.98 * score, size, "int8")
        return trial

    def add_dense_front(self):
        """Add five trials with over 40 front points. Trial 3 inherits from 1, and 4 continues 2."""
        for backbone, width, parent, energy_mj, map50_95 in (
            ("shuffle", 0.25, None, 1.5, 0.26),
            ("shuffle", 0.5, None, 7.0, 0.36),
            ("plain", 0.5, None, 90.0, 0.44),
            ("shuffle", 1.0, 1, 28.0, 0.43),
        ):
            choices = {"backbone": backbone, "width": width, "image_size": 320}
            choices |= {} if parent is None else {"epochs": EPOCHS // 2}
            trial = self.add_trial_with_choices(parent=parent, **choices)
            self.add_size_curve(trial, energy_mj, map50_95, range(96, 320, 16))
        self.add_size_curve(self.add_continuation(2, 2 * EPOCHS), 90.0, 0.49, range(96, 320, 16))

    def add_assessment(
        self, trial, map50_95, split="val", dtype="fp32", images=(), input_size=None
    ):
        """Detects every box of `images`, with 3 false positives on 2 of 10 empty images."""
        names, interval = self.storage.plan.classes, (map50_95 - 0.015, map50_95 + 0.015)
        curves = [tuple(1 - r ** (2 + n) for r in CURVE_RECALLS) for n in range(len(names))]
        classes = [ClassAccuracy(name, 40, map50_95, curves[n]) for n, name in enumerate(names)]
        sizes = SizeAccuracy("small", 40, map50_95), SizeAccuracy("large", 0, None)
        samples = [
            SampleDetections(
                p.index, tuple(PredictedBox(box.label, 0.8, box.xyxy) for box in p.boxes)
            )
            for p in images
        ]
        mean = tuple(sum(at) / len(at) for at in zip(*curves, strict=True))
        parts = tuple(classes), sizes, mean, EmptyImageErrors(10, 2, 3), tuple(samples)
        assessment = Assessment(_make_accuracy(map50_95), interval, interval, *parts)
        self.storage.add_assessment(
            AssessmentRecord(trial, Precision(dtype), split, assessment, input_size)
        )

    def add_failed_trial(self, cause):
        trial = self.add_trial()
        self.storage.add_failure(FailureRecord(trial, cause, began_training=True))
        return trial

    def add_measurement(
        self,
        trial,
        energy_mj,
        dtype="fp32",
        precise=False,
        target=None,
        frame=None,
        disturbed=False,
        input_size=None,
    ):
        plan, interval = self.storage.plan, (energy_mj * 0.9, energy_mj * 1.1)
        reading = Reading(
            energy_mj / 3.5, energy_mj, interval, energy_mj * 0.8, 3.5, 0.7, disturbed
        )
        measurement = Measurement(100_000, 0.25, target or plan.target, reading, precise)
        deployment = DeploymentConfig(input_size, Precision(dtype))
        key = self.storage.get_measurement_key(self.storage.read_trials()[trial], deployment)
        key = replace(key, frame=frame)
        self.storage.add_measurement(MeasurementRecord(key, measurement))

    def add_random_trials(self, trials):
        """The best accuracy saturates with energy, and most trials lie below it."""
        generator = random.Random(0)
        for _ in range(trials):
            energy = math.exp(generator.uniform(0, 4))
            best = 0.45 - 0.3 / energy**0.7
            self.add_scored_trial(energy, best * (1 - 0.5 * generator.random()))


def _make_accuracy(map50_95):
    return Accuracy(min(1.6 * map50_95, 1.0), map50_95, 0.7, 0.6, 0.3)
