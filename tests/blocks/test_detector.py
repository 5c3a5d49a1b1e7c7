import itertools

import pytest
import torch

from lpsearch.blocks import (
    ATTENTION,
    BACKBONES,
    HEADS,
    LOSSES,
    NECKS,
    PRESETS,
    Candidate,
    Detector,
    InputError,
    apply_overrides,
)
from lpsearch.blocks.heads import IGNORED_LABEL, PADDING_LABEL, Targets
from lpsearch.blocks.heads.anchor import fit_anchors
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.models.complexity import count_complexity

REGISTRIES = {"backbone": BACKBONES, "attention": ATTENTION, "neck": NECKS, "head": HEADS}
TIMM_BACKBONES = ["mobilenetv3_small_100", "mobilenetv4_conv_small", "resnet18"]


def build_detector(num_classes=3, **choices):
    return Detector(apply_overrides(PRESETS["plain"], choices).architecture, num_classes)


@pytest.mark.parametrize(
    ("preset", "num_classes", "params", "gflops"),
    [
        ("yolov5s", 6, 7_035_811, 15.797),
        ("shuffle", 3, 3_348_648, 2.851),
        ("shuffle-se", 3, 3_381_416, 2.852),
        ("shuffle-cbam", 3, 3_381_514, 2.852),
        ("shuffle-dw", 3, 1_141_002, 1.869),
        ("shuffle-dw-wiou", 3, 1_141_002, 1.869),
    ],
)
def test_paper_presets_have_expected_parameter_and_flop_counts(preset, num_classes, params, gflops):
    detector = Detector(PRESETS[preset].architecture, num_classes)
    expected = params, pytest.approx(gflops, abs=1e-3)
    assert count_complexity(detector, InputShape(640, 640, 640)) == expected


@pytest.mark.parametrize(
    ("key", "name"),
    [(key, name) for key, registry in REGISTRIES.items() for name in registry]
    + [("backbone", name) for name in TIMM_BACKBONES],
)
@pytest.mark.parametrize("finest_stride", [4, 16])
def test_every_block_gives_valid_outputs_for_non_square_input(key, name, finest_stride):
    detector = build_detector(**{key: name}, finest_stride=finest_stride, width=0.25).eval()
    boxes, scores = detector(torch.rand(2, 64, 128, 3) * 255)
    cell_count = sum(64 * 128 // stride**2 for stride in detector.strides)
    assert detector.strides[0] == finest_stride
    assert boxes.shape[1] in (cell_count, 3 * cell_count)
    assert scores.shape == (2, boxes.shape[1], 3)
    assert (boxes[..., 2:] > boxes[..., :2]).all()
    assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.parametrize(
    ("head", "loss", "num_classes"), list(itertools.product(HEADS, LOSSES, [1, 3]))
)
def test_minimizing_head_loss_recovers_ground_truth_boxes(head, loss, num_classes):
    torch.manual_seed(0)
    detector = build_detector(num_classes, head=head, width=0.25)
    true_boxes = torch.tensor([[10.0, 20, 40, 44], [70, 6, 120, 60], [33, 30, 38, 36]])
    targets = Targets(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 2]) % num_classes, true_boxes)
    detector.head.fit(targets.sizes, 1.5, 64 * 128)
    raw, grid = detector.predict_raw(torch.rand(2, 64, 128, 3) * 255)
    raw = raw.detach().requires_grad_()
    optimizer, box_loss = torch.optim.Adam([raw], 0.2), LOSSES[loss](120)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        optimizer.zero_grad()
        detector.head.loss(raw, grid, targets, box_loss).backward()
        optimizer.step()
    boxes, scores = detector.head.decode(raw.detach(), grid)
    for image, label, box in zip(*targets, strict=True):
        pixel_errors = (boxes[image][scores[image, :, label] > 0.5] - box).abs().amax(1)
        assert pixel_errors.min() < 1.0


@pytest.mark.parametrize(("head", "loss"), list(itertools.product(HEADS, LOSSES)))
def test_padding_rows_do_not_affect_loss(head, loss):
    detector = build_detector(head=head, width=0.25)
    raw, grid = detector.predict_raw(torch.rand(2, 64, 64, 3) * 255)
    boxes = torch.tensor([[10.0, 20, 40, 44], [0, 0, 1, 1], [0, 0, 1, 1]])
    padded = Targets(torch.tensor([1, 0, 0]), torch.tensor([2, -1, -1]), boxes)

    def compute_loss(rows):
        targets = Targets(*(column[rows] for column in padded))
        return detector.head.loss(raw, grid, targets, LOSSES[loss](10)).item()

    assert compute_loss(slice(3)) == pytest.approx(compute_loss(slice(1)))
    assert compute_loss(slice(1, 3)) == pytest.approx(compute_loss(slice(0)))


@pytest.mark.parametrize("head", HEADS)
def test_ignored_box_is_neither_object_nor_background(head):
    detector = build_detector(head=head, width=0.25)
    raw, grid = detector.predict_raw(torch.rand(1, 96, 96, 3) * 255)
    raw, boxes = raw.detach().requires_grad_(), torch.tensor([[10.0, 20, 40, 44], [60, 60, 90, 90]])

    def count_gradients(second_label):
        targets = Targets(torch.tensor([0, 0]), torch.tensor([1, second_label]), boxes)
        loss = detector.head.loss(raw, grid, targets, LOSSES["ciou"](10))
        return torch.autograd.grad(loss, raw)[0].count_nonzero()

    assert count_gradients(IGNORED_LABEL) < count_gradients(PADDING_LABEL) < count_gradients(0)


def test_fit_anchors_finds_cluster_centers():
    sizes = torch.tensor([[8.0, 16], [30, 20], [100, 120]])
    jitter = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)) * 0.05
    assert torch.allclose(fit_anchors(sizes.repeat(100, 1) * jitter.exp(), 3), sizes, rtol=0.03)
    assert torch.allclose(fit_anchors(sizes[:1], 9), sizes[:1].expand(9, 2))


def test_equivalent_overrides_normalize_to_equal_candidates():
    def build_pair(base, **overrides):
        return apply_overrides(Candidate(), base), apply_overrides(Candidate(), base | overrides)

    for first, second in (
        build_pair({"backbone": "csp"}, pretrained=True),
        build_pair({"backbone": "resnet18"}, width=0.5),
        build_pair({"backbone": "shuffle"}, finest_stride=16),
        build_pair({"sppf": False, "width": 0.5}, sppf="false", width="0.5"),
    ):
        assert first == second


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"atention": "se"}, "Did you mean 'attention'"),
        ({"attention": "cbma"}, "Did you mean 'cbam'"),
        ({"backbone": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"width": "wide"}, "width can't be 'wide'"),
        ({"image_size": 0}, "image_size can't be 0.*>= 32"),
        ({"finest_stride": 32}, r"strides \[4, 8, 16, 32\]"),
    ],
)
def test_invalid_override_raises_descriptive_error(choices, message):
    with pytest.raises(InputError, match=message):
        build_detector(**choices)
