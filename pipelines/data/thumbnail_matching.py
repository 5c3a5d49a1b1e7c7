"""Thumbnail comparison: signatures retrieve candidate pairs, and alignment verifies them."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, sparse

from .dataset import THUMBNAIL_SIDE as SIDE

type Floats = NDArray[np.floating]

FREQUENCY_COUNT = 10
PADDING_LEVELS = np.array([0, 114, 255], np.float32)  # black, the gray of YOLO tools, and white
PADDING_TOLERANCE = 10  # gray levels, as JPEG artifacts disturb a flat color
MIN_OVERLAP = 0.55  # the fraction of the area that two shifted frames must share
_FFT_SHAPE = (48, 48)  # the padding keeps shifts of up to half the side from wrapping around
_SHIFTS = np.fft.fftfreq(_FFT_SHAPE[0], 1 / _FFT_SHAPE[0])
_OVERLAPS = np.outer(*[1 - abs(_SHIFTS) / SIDE] * 2)


def _build_warp(matrix: NDArray[np.floating], offset: tuple[float, ...]) -> sparse.csr_array:
    """Return the bilinear resampling matrix of an affine map. `offset` is in image widths."""
    center = (SIDE - 1) / 2
    points = np.indices((SIDE, SIDE)).reshape(2, -1) - center
    source = (matrix @ points + center + SIDE * np.array(offset)[:, None]).clip(0, SIDE - 1)
    corners = np.floor(source)[:, None] + np.array([[0, 0, 1, 1], [0, 1, 0, 1]])[..., None]
    weights = (1 - abs(corners - source[:, None])).prod(axis=0)
    rows, columns = corners.clip(max=SIDE - 1).astype(np.intp)
    entries = np.tile(np.arange(SIDE**2), 4), (rows * SIDE + columns).ravel()
    return sparse.csr_array((weights.ravel().astype(np.float32), entries), (SIDE**2, SIDE**2))


def build_warps(aspect_ratio: float) -> list[sparse.csr_array]:
    """Return resampling matrices for rotations, reflections and crops. The first is the identity.

    Args:
        aspect_ratio: Width over height of the images, which their square thumbnails distort.
    """

    def rotate(degrees: float) -> NDArray[np.floating]:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        return np.array([[cos, -sin], [sin, cos]])

    symmetries = [rotate(angle) * (1, sign) for sign in (1, -1) for angle in (0, 90, 180, 270)]
    stretch = np.array([[1, aspect_ratio], [1 / aspect_ratio, 1]])
    rotations = [stretch * rotate(sign * angle) for angle in (7, 14, 21, 28) for sign in (1, -1)]
    crops = [(0.9, (0, 0)), (0.7, (0, 0))]
    crops += [(0.9, offset) for offset in product((-0.04, 0.04), repeat=2)]
    crops += [(0.85, offset) for offset in product((-0.05, 0.05), repeat=2)]
    crops += [(0.8, offset) for offset in product((-0.07, 0, 0.07), repeat=2)]
    return [
        *(_build_warp(matrix, (0, 0)) for matrix in symmetries + rotations),
        *(_build_warp(scale * np.eye(2), offset) for scale, offset in crops),
    ]


def _build_signature_basis() -> Floats:
    """Return a windowed DCT basis (pixels, frequencies).

    Patterns along one axis only are omitted, or all images with a horizon or black bars would
    match. High frequencies are weighted up, as natural images have little energy in them.
    """
    positions, frequencies = (np.arange(SIDE) + 0.5) / SIDE, np.arange(1, FREQUENCY_COUNT + 1)
    window = np.sqrt(np.sin(np.pi * positions))
    cosines = np.cos(np.pi * np.outer(frequencies, positions))
    cosines = window * (cosines - np.average(cosines, axis=1, weights=window, keepdims=True))
    weights = np.hypot(frequencies, frequencies[:, None])
    basis = np.einsum("uy,vx,uv->yxuv", cosines, cosines, weights)
    return basis.reshape(SIDE**2, -1).astype(np.float32)


_BASIS = _build_signature_basis()


def normalize_contrast(
    thumbnails: NDArray[np.number], sigma: float, ignore_padding: bool = True
) -> Floats:
    """Remove the local mean over `sigma` pixels and divide by the local contrast.

    A faint background then counts as much as a bright object. `thumbnails` and the result are
    (N, pixels). With `ignore_padding`, letterbox bars and rotation fill are masked out.
    """
    images = thumbnails.reshape(-1, SIDE, SIDE).astype(np.float32)
    weights = _mask_padding(images) if ignore_padding else np.ones_like(images)

    def compute_local_mean(values: Floats, sigma: float) -> Floats:
        return _blur(values * weights, sigma) / (_blur(weights, sigma) + 1e-6)

    detail = (images - compute_local_mean(images, sigma)) * weights
    contrast = np.sqrt(compute_local_mean(detail**2, 4 / 3 * sigma) + 1)
    return (detail / contrast).reshape(len(images), -1)


def _blur(images: Floats, sigma: float) -> Floats:
    kernel = ndimage.gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma)
    return kernel.T @ images @ kernel


def _mask_padding(images: Floats) -> Floats:
    """Return 0 on and next to the uniform fill that letterboxing and rotation add, else 1."""
    levels = PADDING_LEVELS[abs(images[:, 0, :1] - PADDING_LEVELS).argmin(axis=1)]
    is_fill = abs(images - levels[:, None, None]) <= PADDING_TOLERANCE
    is_padded = is_fill[:, :: SIDE - 1, :: SIDE - 1].all((1, 2)) & (is_fill.mean((1, 2)) < 0.6)
    is_padding = (is_fill & is_padded[:, None, None]).astype(np.float32)
    return (_blur(is_padding, sigma=0.7) < 0.1).astype(np.float32)


def compute_signatures(thumbnails: Floats, warp: sparse.csr_array | None = None) -> Floats:
    """Return the low DCT coefficients of `thumbnails` (N, pixels) after applying `warp`.

    Each row has unit norm, or a smaller norm if the thumbnail is blank.
    """
    spectra = thumbnails @ (_BASIS if warp is None else warp.T @ _BASIS)
    return spectra / np.maximum(np.linalg.norm(spectra, axis=1, keepdims=True), 10)


def align_thumbnails(
    first: NDArray[np.number], second: NDArray[np.number]
) -> tuple[Floats, Floats]:
    """Find the shift that best aligns each row of `first` with that of `second`, both (N, pixels).

    Uses the masked normalized cross-correlation of Padfield (2012), discounted by the overlap.

    Returns:
        The correlation, up to 1, and the shift's length as a fraction of the side.
    """

    def transform(images: Floats) -> NDArray[np.complex64]:
        return np.asarray(fft.rfft2(images.reshape(-1, SIDE, SIDE), _FFT_SHAPE))

    def correlate(a: NDArray[np.complex64], b: NDArray[np.complex64]) -> Floats:
        return np.asarray(fft.irfft2(a * b.conj(), _FFT_SHAPE))[:, _OVERLAPS >= MIN_OVERLAP]

    a, b = (normalize_contrast(side, sigma=1.5) for side in (first, second))
    mask = transform(np.ones(SIDE**2, np.float32))
    energy = correlate(transform(a**2), mask) * correlate(mask, transform(b**2))
    scores = correlate(transform(a), transform(b)) / np.sqrt(energy.clip(min=0) + 100)
    scores *= np.sqrt(_OVERLAPS[_OVERLAPS >= MIN_OVERLAP])
    lengths = np.hypot(_SHIFTS, _SHIFTS[:, None])[_OVERLAPS >= MIN_OVERLAP] / SIDE
    return scores.max(axis=1), lengths[scores.argmax(axis=1)].astype(np.float32)
