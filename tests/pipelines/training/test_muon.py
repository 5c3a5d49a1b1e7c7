import pytest
import torch

from lpsearch.pipelines.training.muon import orthogonalize


@pytest.mark.parametrize("shape", [(2, 16, 72), (2, 72, 16), (1, 1, 98)])
def test_orthogonalize_keeps_singular_vectors_and_moves_singular_values_near_one(shape):
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = torch.linspace(1e-3, 1e-4, min(shape[1:]))
    projected = u.mT @ orthogonalize(u * singular_values @ vh) @ vh.mT
    diagonal = projected.diagonal(dim1=1, dim2=2)
    assert ((diagonal > 0.6) & (diagonal < 1.3)).all()
    torch.testing.assert_close(projected, torch.diag_embed(diagonal), atol=1e-3, rtol=0)
