import itertools

import onnxruntime
import pytest

from lpsearch.blocks import PAPER_ROWS, Candidate, InputError, apply_overrides
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.pipelines.export.onnx_exporter import write_onnx
from lpsearch.pipelines.models.device import ComputeDevice
from lpsearch.pipelines.training.trainer import Trainer
from lpsearch.search import Config, StudySettings
from lpsearch.search.config.search_space import PAPER, WIDE, SearchSpace
from lpsearch.search.engine.preflight import resolve_search_space
from lpsearch.search.scheduling.sampler import CandidateSampler

PAPER_CANDIDATES = [
    apply_overrides(Candidate(), dict(zip(PAPER.axes, values, strict=True)))
    for values in itertools.product(*PAPER.axes.values())
]


def test_paper_space_has_48_candidates_includes_paper_rows_and_is_subset_of_wide_space():
    assert len(set(PAPER_CANDIDATES)) == 48
    assert {apply_overrides(row, {}) for row in PAPER_ROWS.values()} < set(PAPER_CANDIDATES)
    for candidate in PAPER_CANDIDATES:
        choices = {key: candidate.config[key] for key in WIDE.axes} | {"pretrained": True}
        assert all(value in WIDE.axes[key] for key, value in choices.items())
        assert apply_overrides(Candidate(), choices) == candidate


@pytest.mark.parametrize("candidate", PAPER_CANDIDATES)
@pytest.mark.slow
def test_paper_candidate_trains_and_exports(candidate, tmp_path):
    data = cache_images(load_dataset(get_synthetic_dataset(train=4, val=2)), [64])
    overrides = {"image_size": 64, "batch_size": 4, "width": 0.125, "neck_width": 8}
    trainer = Trainer(
        apply_overrides(candidate, overrides), 0, data, ComputeDevice("cpu"), fetch_weights=False
    )
    initial_weights = [weight.clone() for weight in trainer.detector.head.parameters()]
    assert list(trainer.run_epoch(0)) == [1]
    assert trainer.get_epoch_loss() > 0
    assert not any(
        map(lambda a, b: a.equal(b), initial_weights, trainer.detector.head.parameters())
    )
    write_onnx(trainer.detector, trainer.shape, tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert [output.shape[-1] for output in outputs] == [4, 6]


def test_sampler_exhausts_space_without_duplicates():
    axes = {
        "backbone": ("plain", "resnet18"),
        "width": (0.5, 1.0),
        "attention": ("none", "se", "cbam"),
    }
    sampler, proposed = CandidateSampler(SearchSpace(axes, ("plain",)), seed=0), {}
    while proposal := sampler.propose(proposed):
        proposed.update([proposal])
        sampler.tell(proposal[1], len(proposed), 1 / len(proposed), len(proposed) % 4 == 0)
    assert next(iter(proposed.values())) == {"backbone": "plain", "width": 1.0, "attention": "none"}
    assert len(proposed) == 9  # resnet18 has one width


def test_config_replaces_axes_and_flags_fix_values():
    config = Config(space={"neck_width": (64, "32", 64)}, set={"loss": "wiou"})
    axes = resolve_search_space(StudySettings(config=config, from_scratch=True, image_size=96)).axes
    expected = {
        "neck_width": (32, 64),
        "loss": ("wiou",),
        "pretrained": (False,),
        "image_size": (96,),
    }
    assert axes == WIDE.axes | expected


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"neck": ()}, "no value for neck"),
        ({"epochs": (1, 2)}, "one schedule"),
        ({"nek": (1,)}, "'neck'"),
    ],
)
def test_invalid_axis_is_rejected(space, message):
    with pytest.raises(InputError, match=message):
        resolve_search_space(StudySettings(config=Config(space=space)))
