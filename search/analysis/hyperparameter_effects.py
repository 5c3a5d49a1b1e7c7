"""The effect of each searched hyperparameter on a study's accuracy and energy."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from ...blocks.config import Architecture, Choice, Choices
from ...pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from ...pipelines.models.precision import Precision
from ...pipelines.runtimes.registry import Runtime
from ..storage.schema import MeasurementKey
from ..storage.study_storage import StudyStorage
from .effects import Effect, EffectEstimator, Observation, estimate_paired_effect
from .results import select_measurements

BACKBONE_DEPENDENT_KEYS = "pretrained", "finest_stride"  # unless the study searches them
GRAPH_KEYS = set(Architecture.__struct_fields__) - {"pretrained"}


class HyperparameterEffect(NamedTuple):
    """The effect of changing the hyperparameter `key` from `before` to `after`."""

    key: str
    before: Choice
    after: Choice
    coupled_changes: dict[str, tuple[Choice, Choice]]  # the confounded changes, as (before, after)
    accuracy: dict[int, Effect | None]  # on validation mAP50-95, by epoch
    energy: Effect | None  # on the natural logarithm of energy
    alters_graph: bool = True

    @property
    def is_significant(self) -> bool:
        """Whether the effect on energy, or on accuracy at any epoch, is significant."""
        return any(e.is_significant for e in (self.energy, *self.accuracy.values()) if e)


class HyperparameterEffects(NamedTuple):
    """All effects that a study's trials can estimate."""

    epochs: list[int]  # the full schedule, then the first rung, which has no selection bias
    effects: list[HyperparameterEffect]
    unestimated_keys: list[str]  # searched hyperparameters without an estimable effect


def estimate_hyperparameter_effects(study: StudyStorage) -> HyperparameterEffects:
    """Estimate the effects of the hyperparameters that `study` searched, and of quantization."""
    configs = {trial.number: trial.candidate.config for trial in study.read_trials()}
    coupled = _find_backbone_dependent_values(study, list(configs.values()))
    # An inherited score is partly the parent's, so it says little about the trial's own choices.
    inherited = {trial.number for trial in study.read_trials() if trial.parent is not None}
    scores = [score for score in study.read_trial_scores() if score.trial not in inherited]
    full = study.plan.space.epochs
    epochs = list(dict.fromkeys([full, min((score.epochs for score in scores), default=full)]))

    def build_estimator(observations: Iterable[Observation]) -> EffectEstimator:
        return EffectEstimator(
            [({k: v for k, v in c.items() if k not in coupled}, y) for c, y in observations]
        )

    accuracy = {
        epoch: build_estimator(
            (configs[s.trial], s.accuracy.map50_95) for s in scores if s.epochs == epoch
        )
        for epoch in epochs
    }
    # Hyperparameters scale energy multiplicatively, so their effects are additive in log energy.
    readings = {k: m.reading for k, m in select_measurements(study, study.plan.target).items()}
    log_energy = {k: math.log(r.energy_mj) for k, r in readings.items() if r.energy_mj > 0}
    energy = build_estimator(
        (asdict(key.graph.architecture), value)
        for key, value in log_energy.items()
        if key.graph and key == MeasurementKey(key.graph) and not key.graph.is_resized
    )
    searched_keys = [key for key, axis in study.plan.space.axes.items() if len(axis) > 1]
    effects = [
        HyperparameterEffect(
            key,
            *pair,
            coupled_changes=_get_coupled_changes(coupled, *pair) if key == "backbone" else {},
            accuracy={epoch: accuracy[epoch].estimate_effect(key, *pair) for epoch in epochs},
            energy=energy.estimate_effect(key, *pair),
            alters_graph=key in GRAPH_KEYS,
        )
        for key in searched_keys
        for pair in _list_comparisons([config[key] for config in configs.values()])
    ]
    effects.append(_estimate_quantization_effect(study, log_energy))
    effects = [effect for effect in effects if effect.energy or any(effect.accuracy.values())]
    unestimated_keys = [key for key in searched_keys if all(e.key != key for e in effects)]
    return HyperparameterEffects(epochs, effects, unestimated_keys)


def _list_comparisons(values: Sequence[Choice]) -> list[tuple[Choice, Choice]]:
    """Pair adjacent numbers. Pair categories with "none", or else with the most frequent one."""
    counts = Counter(values)
    numbers = [value for value in counts if isinstance(value, int | float)]
    if len(numbers) == len(counts):
        return list(itertools.pairwise(sorted(numbers)))
    reference = "none" if "none" in counts else counts.most_common(1)[0][0]
    return [(reference, value) for value in sorted(counts, key=str) if value != reference]


def _find_backbone_dependent_values(
    study: StudyStorage, configs: Sequence[Choices]
) -> dict[str, dict[Choice, Choice]]:
    """Return the hyperparameters that the backbone determines, with their value per backbone."""
    values = {}
    for key in BACKBONE_DEPENDENT_KEYS:
        pairs = {(config["backbone"], config[key]) for config in configs}
        if len(study.plan.space.axes.get(key, ())) < 2 and len(dict(pairs)) == len(pairs):
            values[key] = dict(pairs)
    return values


def _get_coupled_changes(
    coupled: dict[str, dict[Choice, Choice]], before: Choice, after: Choice
) -> dict[str, tuple[Choice, Choice]]:
    return {key: (v[before], v[after]) for key, v in coupled.items() if v[before] != v[after]}


def _estimate_quantization_effect(
    study: StudyStorage, log_energy: dict[MeasurementKey, float]
) -> HyperparameterEffect:
    """Pair each INT8 variant at the trained size with the trial that it was quantized from."""
    runtime = study.plan.target.runtime or Runtime.ONNX_RUNTIME
    fp32, int8 = AS_TRAINED, DeploymentConfig(None, Precision.INT8, runtime)
    scores = {
        (s.trial, s.deployment): s.accuracy.map50_95 for s in study.read_scores() if s.is_final
    }
    trials = [trial for trial in study.read_trials() if (trial.number, int8) in scores]
    differences = [scores[t.number, int8] - scores[t.number, fp32] for t in trials]
    keys = [(study.get_measurement_key(t), study.get_measurement_key(t, int8)) for t in trials]
    ratios = [log_energy[b] - log_energy[a] for a, b in keys if {a, b} <= log_energy.keys()]
    accuracy = {study.plan.space.epochs: estimate_paired_effect(differences)}
    return HyperparameterEffect(
        "dtype", fp32.precision, int8.precision, {}, accuracy, estimate_paired_effect(ratios)
    )
