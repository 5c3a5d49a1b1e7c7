"""Shallower timm backbones, odd feature maps, and weights that are inherited from a parent."""

import pytest
import torch

from lpsearch.blocks import HEADS, NECKS, PRESETS, apply_overrides
from lpsearch.blocks.detector import Detector


def build_detector(preset="plain", **choices):
    return Detector(apply_overrides(PRESETS[preset], choices).architecture, num_classes=2)


def list_inherited(child, parent):
    """Return the names of the components in which `child` has the parameters of `parent`."""
    weights = dict(parent.named_parameters())
    return [
        name
        for name, component in child.named_children()
        if (own := dict(component.named_parameters(prefix=name)))
        and all(key in weights and torch.equal(value, weights[key]) for key, value in own.items())
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["backbone", "neck", "head"]),
        ({"head": "anchor"}, ["backbone", "neck"]),
        ({"attention": "se"}, ["backbone", "neck", "head"]),
        ({"neck_width": 16}, ["backbone"]),
        ({"finest_stride": 16}, ["backbone"]),
    ],
)
def test_child_inherits_the_components_that_it_shares(changes, expected):
    parent, child = build_detector(), build_detector(**changes)
    child.inherit_weights(parent.state_dict())
    assert list_inherited(child, parent) == expected


def test_parent_with_another_backbone_is_rejected():
    with pytest.raises(ValueError, match="another backbone"):
        build_detector(width=0.5).inherit_weights(build_detector().state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "mobilenetv3_small_100", "resnet18"])
def test_shallower_backbone_keeps_its_outputs_and_inherits_the_remaining_blocks(name):
    parent, child = build_detector(backbone=name), build_detector(backbone=name, depth=0.5)
    counts = [sum(p.numel() for p in model.backbone.parameters()) for model in (child, parent)]
    assert 0.4 < counts[0] / counts[1] < 0.7
    child.inherit_weights(parent.state_dict())
    assert list_inherited(child, parent) == ["backbone", "neck", "head"]
    images = torch.zeros(1, 64, 96, 3)
    assert child.eval()(images)[0].shape == parent.eval()(images)[0].shape


@pytest.mark.parametrize("neck", ["c3", "dw", "light"])
def test_built_in_necks_accept_multiples_of_half_the_stride(neck):
    detector = build_detector(neck=neck)
    assert detector.find_size_multiple() == 16
    boxes, _ = detector(torch.zeros(1, 48, 112, 3))
    assert boxes.shape[1] == 6 * 14 + 3 * 7 + 2 * 4


def test_neck_that_needs_even_maps_keeps_the_full_stride(monkeypatch):
    class EvenNeck(torch.nn.Module):
        def __init__(self, channels, width):
            super().__init__()
            self.channels = channels

        def forward(self, levels):
            coarse = torch.nn.functional.interpolate(levels[-1], scale_factor=2.0)
            return [*levels[:-2], levels[-2] + coarse.mean(1, keepdim=True), levels[-1]]

    monkeypatch.setitem(NECKS, "even", EvenNeck)
    assert build_detector(neck="even").find_size_multiple() == 32


@pytest.mark.slow
def test_backbone_with_one_input_size_can_be_shortened():
    detector = build_detector(backbone="swin_tiny_patch4_window7_224", depth=0.5, image_size=224)
    assert detector.eval()(torch.zeros(1, 224, 224, 3))[0].isfinite().all()


@pytest.mark.parametrize("head", HEADS)
def test_classes_inherit_their_scores_by_name(head):
    parent = build_detector(head=head).eval()
    torch.nn.init.normal_(parent.head.convs[0].bias)
    child = Detector(apply_overrides(PRESETS["plain"], {"head": head}).architecture, 3).eval()
    assert not child.inherit_weights(parent.state_dict(), ["Dog", "new", "cat"], ["cat", "dog"])
    images = torch.rand(1, 64, 64, 3) * 255
    (parent_boxes, parent_scores), (boxes, scores) = parent(images), child(images)
    torch.testing.assert_close(boxes, parent_boxes)
    torch.testing.assert_close(scores[..., [2, 0]], parent_scores)
