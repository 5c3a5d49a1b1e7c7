"""Plugins: the identity of their code, and the interfaces of their blocks."""

import pytest
import torch

from lpsearch.blocks import (
    ATTENTION,
    PRESETS,
    BoxLoss,
    Detector,
    InputError,
    Overlap,
    apply_overrides,
    load_plugins,
)
from lpsearch.blocks.plugins import check_block_digests, check_importable, get_block_digests

PLUGIN = """
import torch
from lpsearch.blocks import ATTENTION

GAIN = 2

def activate(x):
    return (GAIN * x).sigmoid()

class Gate(torch.nn.Identity):
    def forward(self, x):
        return x * activate(x)

class Other(torch.nn.Identity):
    size = 1

ATTENTION["gate"] = Gate
ATTENTION["other"] = Other
"""


@pytest.fixture
def load_gate(tmp_path):
    def load(source):
        (path := tmp_path / "plugin.py").write_text(source)
        load_plugins([path])
        return apply_overrides(PRESETS["plain"], {"attention": "gate"})

    yield load
    del ATTENTION["gate"], ATTENTION["other"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("x * act", "x + act"), ("sigmoid", "tanh"), ("= 2", "= 3"), ("= Gate", "= Other")],
)
def test_edit_of_a_block_or_its_dependencies_is_detected(load_gate, old, new):
    digests = get_block_digests(load_gate(PLUGIN))
    load_gate(PLUGIN.replace(old, new))
    with pytest.raises(InputError, match="attention=gate has changed since run was trained"):
        check_block_digests(digests, "run")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size = 1", "size = 2"),
        ("import ATTENTION", "import ATTENTION, LOSSES"),
        ("GAIN = 2", "GAIN=2  # a comment"),
        ("def activate(x):", 'def activate(x):\n    """A docstring."""'),
    ],
)
def test_unrelated_edit_keeps_the_digest(load_gate, old, new):
    digests = get_block_digests(load_gate(PLUGIN))
    assert list(digests) == ["attention=gate"]
    assert get_block_digests(load_gate(PLUGIN.replace(old, new))) == digests


def test_attention_must_preserve_the_shape(load_gate):
    candidate = load_gate(PLUGIN.replace("x * activate(x)", "x.mean((2, 3), keepdim=True)"))
    with pytest.raises(ValueError, match=r"Gate\.forward must return the shape of its input"):
        Detector(candidate.architecture, 1)(torch.zeros(1, 64, 64, 3))


def test_loss_must_not_be_reduced():
    class MeanLoss(BoxLoss):
        def forward(self, overlap, matched):
            return (overlap.predicted - overlap.true).abs().mean()

    with pytest.raises(ValueError, match=r"one loss per pair.* \(3,\), not \(\)"):
        MeanLoss(1)(Overlap(torch.zeros(3, 4), torch.ones(3, 4)), torch.ones(3))


def test_block_of_the_calling_script_is_rejected(monkeypatch):
    monkeypatch.setitem(ATTENTION, "inline", type("Inline", (), {"__module__": "__main__"}))
    with pytest.raises(InputError, match="attention=inline is defined in the calling script"):
        check_importable([("attention", "se"), ("attention", "inline")])
