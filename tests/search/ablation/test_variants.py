"""The rows of an ablation: the paper's, user-defined ones, or swaps around a trial."""

import pytest

from lpsearch.blocks import ATTENTION, PAPER_ROWS, InputError, apply_overrides
from lpsearch.search import Changes, Config, Observer, StudySettings, run_ablation
from lpsearch.search.ablation.paper import PAPER_RESULTS, PARENTS
from lpsearch.search.ablation.rows import diff_choices
from lpsearch.search.ablation.runner import build_ablation_spec, count_paper_complexity
from lpsearch.search.ablation.variants import (
    MAX_SWAP_COUNT,
    build_custom_variants,
    build_paper_variants,
    build_variants_around,
)
from lpsearch.search.config.search_space import PAPER, WIDE

from ...support.study_factory import EPOCHS, StudyFactory

CHANGES = {"se": {"attention": "se"}, "dw": {"neck": "dw"}}


def get_row_changes(variants):
    """Return each row's parent and the hyperparameters that differ from it."""
    configs = {variant.name: variant.build_candidate().config for variant in variants}
    return {
        variant.name: (
            variant.parent,
            diff_choices(configs[variant.parent], configs[variant.name]),
        )
        for variant in variants[1:]
    }


def build_variants(*arguments, **settings):
    return build_custom_variants(Changes(*arguments), StudySettings(**settings))


def test_paper_rows_equal_presets_and_each_changes_one_block():
    variants = build_paper_variants(StudySettings(epochs=3))
    assert {variant.name: variant.build_candidate() for variant in variants} == {
        name: apply_overrides(row, {"epochs": 3}) for name, row in PAPER_ROWS.items()
    }
    assert list(PAPER_RESULTS) == list(PAPER_ROWS) == ["yolov5s", *PARENTS]
    assert [len(change) for _, change in get_row_changes(variants).values()] == [3, 1, 1, 1, 1]


def test_baseline_complexity_matches_paper_at_any_training_size():
    count = count_paper_complexity(
        apply_overrides(PAPER_ROWS["yolov5s"], {"image_size": 64}).architecture
    )
    assert (count.params, round(count.gflops, 1)) == (PAPER_RESULTS["yolov5s"].params, 15.8)


@pytest.mark.parametrize(("cumulative", "parent"), [(False, "plain"), (True, "se")])
def test_cumulative_selects_the_default_parent(cumulative, parent):
    assert get_row_changes(build_variants(CHANGES, "plain", cumulative)) == {
        "se": ("plain", {"attention": "se"}),
        "dw": (parent, {"neck": "dw"}),
    }


def test_row_with_new_backbone_gets_its_default_stride():
    variants = build_variants(
        {"control": {"from": "shuffle-dw-wiou", "backbone": "shuffle-one-stem"}}
    )
    assert len(variants) == 7
    assert get_row_changes(variants)["control"][1] == {
        "backbone": "shuffle-one-stem",
        "finest_stride": 8,
    }


def test_trial_baseline_keeps_its_epochs_unless_a_time_budget_is_set(tmp_path):
    StudyFactory(tmp_path).add_trial_with_choices(backbone="plain")
    baseline = build_variants(CHANGES, "made-up/0", root=tmp_path)[0]
    assert (baseline.choices["epochs"], baseline.choices["image_size"]) == (EPOCHS, 96)
    assert (
        "epochs" not in build_variants(CHANGES, "made-up/0", root=tmp_path, seconds=60)[0].choices
    )


def test_around_swaps_every_value_of_a_small_space(tmp_path):
    StudyFactory(tmp_path, axes=PAPER.axes).add_trial_with_choices(width=0.25, neck_width=16)
    settings = StudySettings(root=tmp_path, config=Config(set={"neck": "dw"}))
    swaps = get_row_changes(build_variants_around("made-up/0", settings, Observer()))
    assert list(swaps) == [
        *("backbone=shuffle", "sppf=false", "attention=se", "attention=cbam", "loss=wiou")
    ]
    assert swaps["backbone=shuffle"] == ("trial-0", {"backbone": "shuffle", "finest_stride": 16})


def test_around_limits_swap_count_and_covers_every_hyperparameter(tmp_path):
    axes = WIDE.axes | {"backbone": ("mobilenetv3_small_100", "plain")}
    factory = StudyFactory(tmp_path, axes=axes)
    factory.add_trial_with_choices(
        backbone="plain", pretrained=True, width=0.5, neck="light", neck_width=32
    )
    swaps = get_row_changes(
        build_variants_around("made-up/0", StudySettings(root=tmp_path), Observer())
    )
    assert len(swaps) == MAX_SWAP_COUNT and "neck_width=128" not in swaps
    assert {name.partition("=")[0] for name in swaps} == set(axes) - {"pretrained", "depth"}
    assert swaps["backbone=mobilenetv3_small_100"][1]["pretrained"]


def test_spec_derives_name_image_sizes_and_pretrained_backbones_from_rows():
    def build_spec(variants):
        return build_ablation_spec(StudySettings(device="cpu"), variants, seeds=3)

    default_spec = build_spec(build_paper_variants(StudySettings(epochs=2, from_scratch=True)))
    assert (default_spec.name, default_spec.trials, default_spec.seconds) == (
        "ablate-{data}",
        18,
        None,
    )
    others = [
        build_paper_variants(StudySettings(config=Config(set={"optimizer": "adamw"}))),
        build_variants(CHANGES, "plain"),
        build_variants(CHANGES, "plain", True),
        build_variants({"small": {"image_size": 64}}, "mobile", image_size=96),
    ]
    assert len({default_spec.name, *(build_spec(variants).name for variants in others)}) == 5
    assert build_spec(others[-1]).space.axes == {
        "image_size": (64, 96),
        "backbone": ("mobilenetv4_conv_small",),
        "pretrained": (True,),
    }


@pytest.mark.parametrize(
    ("config", "around", "message"),
    [
        (Config(set={"neck": "dw"}), None, "differ in neck"),
        (Config(space={"neck": ("dw",)}), None, "`space` in --config has no effect"),
        (Config(ablation=Changes({}, "plain")), None, "has no changes"),
        (Config(ablation=Changes(CHANGES, "plian")), None, "Did you mean 'plain'"),
        (Config(ablation=Changes({"a": {"nek": "dw"}}, "plain")), None, "row a: Unknown choice"),
        (Config(ablation=Changes({"a": {"neck": "light"}}, "plain")), None, "the same model"),
        (Config(ablation=Changes({"a": {"from": "b"}}, "plain")), None, "a row above it"),
        (Config(ablation=Changes({"plain": {"flip": 0}}, "plain")), None, "Duplicate row"),
        (Config(ablation=Changes({"a\nb": {"flip": 0}}, "plain")), None, "on one line"),
        (Config(ablation=Changes({"a": {"image_size": 64}}, "plain")), None, "Pass --image-size"),
        (Config(ablation=Changes({"a": {"finest_stride": 32}}, "plain")), None, "can't be built"),
        (Config(ablation=Changes({"a": {"attention": "odd"}}, "plain")), None, "ZeroDivision"),
        (Config(ablation=Changes(CHANGES)), "made-up/0", "Give one"),
        (Config(), "plain", "takes a trial"),
        (Config(), "made-up/7", "no trial 7"),
        (Config(), "made-up/0", "no other value"),
    ],
)
def test_invalid_rows_are_rejected_before_any_write(tmp_path, monkeypatch, config, around, message):
    monkeypatch.setitem(ATTENTION, "odd", lambda channels: channels / 0)
    StudyFactory(tmp_path).add_trial_with_choices()
    with pytest.raises(InputError, match=message):
        run_ablation(StudySettings(root=tmp_path, config=config), around=around)
    assert [directory.name for directory in (tmp_path / "studies").iterdir()] == ["made-up"]
