import pytest

from lpsearch.blocks import PRESETS
from lpsearch.search import Result
from lpsearch.search.analysis.descriptions import describe_candidate


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        (
            "deep",
            {"width": 0.25, "neck_width": 16},
            "deep backbone x0.25, light neck (16 ch), anchor-free, stride 16, CIoU, 96 px",
        ),
        (
            "shuffle-dw-wiou",
            {"sppf": True},
            "shuffle backbone, SPPF, CBAM attention, depthwise neck (128 ch), anchor-based, "
            "stride 16, Wise-IoU, 96 px",
        ),
        (
            "mobile",
            {"attention": "gate", "neck": "bifpn", "head": "dfl", "loss": "giou"},
            "mobilenetv4_conv_small backbone, pretrained, gate attention, bifpn neck (48 ch), "
            "dfl head, stride 16, giou loss, 96 px",
        ),
    ],
    ids=["small", "paper", "plugins"],
)
def test_candidate_description_names_each_block(preset, overrides, expected):
    config = PRESETS[preset].config | {"finest_stride": 16, "image_size": 96} | overrides
    assert describe_candidate(Result(model="m", config=config)) == expected
