"""Pruning in a real study. Without a time limit, no outcome depends on the machine's speed."""

import pytest
from msgspec.structs import replace

from lpsearch.blocks import BACKBONES
from lpsearch.pipelines import DataChoice
from lpsearch.search import Config, StudySettings, front, run_study
from lpsearch.search.storage.study_storage import StudyStorage

PLUGIN = """
from lpsearch.blocks import BACKBONES

class MaskedBackbone(BACKBONES["plain"]):
    '''Costs more than `plain`, and receives zeros, so it cannot learn.'''

    def __init__(self, width):
        super().__init__(2 * width)

    def forward(self, images):
        return super().forward(0 * images)

BACKBONES["masked"] = MaskedBackbone
"""
CHOICES = {"width": 0.5, "sppf": False, "attention": "none", "neck": "light", "neck_width": 32}
CHOICES |= {"head": "free", "finest_stride": 8, "loss": "ciou"}
EPOCHS = 18


@pytest.mark.slow
def test_pruned_trial_has_a_score_and_no_checkpoint(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "masked", None)  # so that the plugin's entry is removed
    (plugin := tmp_path / "masked_backbone.py").write_text(PLUGIN)
    config = Config((str(plugin),), {"backbone": ("masked", "plain")}, CHOICES)
    settings = StudySettings(
        data=DataChoice(str(tiny_data)),
        epochs=EPOCHS,
        image_size=64,
        device="cpu",
        precision="fp32",
        config=config,
        root=tmp_path,
    )
    run_study(replace(settings, trials=1))  # completes `plain`
    run_study(replace(settings, trials=2))

    results = {r.config["backbone"]: r for r in front(everything=True, root=tmp_path)}
    pruned, study = results["masked"], StudyStorage.find(tmp_path)
    assert (pruned.status, pruned.pareto) == ("screened", False)
    assert pruned.epochs < EPOCHS
    assert pruned.map50_95 < 0.01 < results["plain"].map50_95
    assert not study.get_model_path(pruned.trial).exists()
    assert study.get_model_path(results["plain"].trial).exists()
