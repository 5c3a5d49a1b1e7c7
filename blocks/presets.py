"""Named candidates: starting points for a search, and the rows of the reference ablation.

`PAPER_ROWS` follows Qi and He, "Low-power neural network based on YOLOv5s".
"""

from msgspec.structs import replace

from .config import Architecture, Candidate, Recipe

_SHUFFLE = Architecture(backbone="shuffle", sppf=False)
_SHUFFLE_DW = replace(_SHUFFLE, attention="cbam", neck="dw")
_LIGHT = Architecture(backbone="plain", sppf=False, neck="light", neck_width=48, head="free")

PAPER_ROWS = {
    "yolov5s": Candidate(),
    "shuffle": Candidate(_SHUFFLE),
    "shuffle-se": Candidate(replace(_SHUFFLE, attention="se")),
    "shuffle-cbam": Candidate(replace(_SHUFFLE, attention="cbam")),
    "shuffle-dw": Candidate(_SHUFFLE_DW),
    "shuffle-dw-wiou": Candidate(_SHUFFLE_DW, Recipe(loss="wiou")),
}

PRESETS = PAPER_ROWS | {
    "plain": Candidate(_LIGHT),
    "deep": Candidate(replace(_LIGHT, backbone="deep")),
    "mobile": Candidate(replace(_LIGHT, backbone="mobilenetv4_conv_small", pretrained=True)),
    "deep-large": Candidate(replace(_LIGHT, backbone="deep", width=1.5, sppf=True, neck_width=96)),
    "resnet": Candidate(replace(_LIGHT, backbone="resnet18", pretrained=True, neck_width=96)),
}
