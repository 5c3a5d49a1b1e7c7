"""Grouping of near-duplicates: video frames, bursts and augmented copies."""

import hashlib
import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..utils.filesystem import atomic_write, get_cache_directory
from .copy_names import find_counter_families, find_derived_names, find_marked_families
from .dataset import Sample

if TYPE_CHECKING:
    from .thumbnail_matching import Floats

type Indices = NDArray[np.intp]

CACHE_VERSION = 1  # increment when the result of `_group_thumbnails` changes
MIN_SIGNATURE_SIMILARITY = 0.6  # for a pair to be aligned at all
MIN_COPY_CORRELATION = 0.57  # after alignment, for any pair
MIN_NEIGHBOR_CORRELATION = 0.5  # for consecutive files
MAX_EXHAUSTIVE_COUNT = 4096
MAX_REPRESENTATIVE_COUNT = 256  # of each group, in the search for further matches
# Locality-sensitive hashing: a pair at a cosine similarity of 0.85 agrees in a bit this often.
BIT_AGREEMENT, MAX_MISS_RATE, BUCKET_SIZE = 0.82, 0.05, 96
BATCH_SIZE = 1024


def stack_thumbnails(samples: Sequence[Sample]) -> NDArray[np.uint8]:
    """Return the flattened thumbnails (N, pixels) of `samples`."""
    pixels = b"".join(sample.thumbnail for sample in samples)
    return np.frombuffer(pixels, np.uint8).reshape(len(samples), -1)


def group_near_duplicates(samples: Sequence[Sample]) -> Indices:
    """Return a group id for each of `samples`, in natural order, from pixels and file names."""
    images = [sample.image for sample in samples]
    families = [*find_marked_families(images), *find_counter_families(images)]
    links = [(family[0], index) for family in families for index in family]
    links += find_derived_names(images).items()
    return merge_groups(group_by_pixels(samples), links)


def group_by_pixels(samples: Sequence[Sample]) -> Indices:
    """Return each of `samples`' connected component in the graph of matching thumbnails."""
    thumbnails = stack_thumbnails(samples)
    aspect_ratio = round(statistics.median_low(s.width / s.height for s in samples), 2) or 1
    key = hashlib.sha256(thumbnails).hexdigest()[:32]
    cache = get_cache_directory("groups") / f"{key}-{aspect_ratio}-v{CACHE_VERSION}.npy"
    if cache.exists():
        groups = np.load(cache)
    else:
        groups = _group_thumbnails(thumbnails, aspect_ratio)
        with atomic_write(cache) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, groups)
    # Blank images match nothing by their thumbnails, not even their exact copies.
    return merge_groups(groups, link_equal_keys(sample.digest for sample in samples))


def link_equal_keys(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Return a pair of indices for each repeat in `keys`: its first occurrence, and its own."""
    first_indices = {}
    links = ((first_indices.setdefault(key, index), index) for index, key in enumerate(keys))
    return [(first, index) for first, index in links if first != index]


def merge_groups(groups: Indices, links: Iterable[tuple[int, int] | Indices]) -> Indices:
    """Return the ids in `groups` after joining the groups of each pair of indices in `links`."""
    pairs = np.array(links if isinstance(links, np.ndarray) else list(links), np.intp)
    if not len(pairs):
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import, and a cached result needs none

    graph = coo_array((np.ones(len(pairs), np.bool_), groups[pairs.T]), shape=(len(groups),) * 2)
    return csgraph.connected_components(graph, directed=False)[1].astype(np.intp)[groups]


def _group_thumbnails(thumbnails: NDArray[np.uint8], aspect_ratio: float) -> Indices:
    from . import thumbnail_matching as matching

    def verify(pairs: Indices, warp_index: int, min_correlation: float) -> Iterator[Indices]:
        for start in range(0, len(pairs), BATCH_SIZE):
            batch = pairs[start : start + BATCH_SIZE]
            warped = (warps[warp_index] @ thumbnails[batch[:, 0]].T).T
            correlations, _ = matching.align_thumbnails(warped, thumbnails[batch[:, 1]])
            yield from batch[correlations >= min_correlation]

    warps, indices = matching.build_warps(aspect_ratio), np.arange(len(thumbnails))
    neighbors = np.column_stack([indices[:-1], indices[1:]])
    groups = merge_groups(indices, verify(neighbors, 0, MIN_NEIGHBOR_CORRELATION))

    batches = np.array_split(thumbnails, math.ceil(len(thumbnails) / BATCH_SIZE))
    normalized = np.concatenate([matching.normalize_contrast(batch, sigma=3) for batch in batches])
    signatures = matching.compute_signatures(normalized)
    # A pass links each image to one other group, so the identity is repeated for dense clusters.
    for warp_index in [0, *range(len(warps)), 0]:
        queries = matching.compute_signatures(normalized, warps[warp_index])
        candidates = _find_candidates(queries, signatures, groups, seed=warp_index)
        groups = merge_groups(groups, verify(candidates, warp_index, MIN_COPY_CORRELATION))
    return groups


def _find_candidates(queries: Floats, signatures: Floats, groups: Indices, seed: int) -> Indices:
    """Return index pairs (N, 2) of a query and its most similar signature in another group."""
    best_matches = np.zeros(len(queries), np.intp)
    best_similarities = np.full(len(queries), MIN_SIGNATURE_SIMILARITY, np.float32)
    indices = _select_representatives(groups)
    representatives = queries[indices], signatures[indices], groups[indices]
    for planes in _draw_hyperplanes(len(indices), queries.shape[1], seed):
        matches, similarities = _search_hash_table(*representatives, planes)
        is_better = similarities > best_similarities[indices]
        best_matches[indices[is_better]] = indices[matches[is_better]]
        best_similarities[indices[is_better]] = similarities[is_better]
    matched = np.flatnonzero(best_similarities > np.float32(MIN_SIGNATURE_SIMILARITY))
    return np.column_stack([matched, best_matches[matched]])


def _select_representatives(groups: Indices) -> Indices:
    """Return all indices of `groups`, with large groups subsampled evenly."""
    order = np.argsort(groups, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    strides = -(-np.bincount(groups)[groups[order]] // MAX_REPRESENTATIVE_COUNT)
    return order[ranks % strides == 0]


def _draw_hyperplanes(vector_count: int, dimension: int, seed: int) -> Floats:
    """Return the normals (tables, `dimension`, bits) of a locality-sensitive hash (Charikar, 2002).

    A small set gets one table with no bits, which is an exhaustive search. Otherwise the number of
    tables grows with the number of bits, so that recall does not depend on `vector_count`.
    """
    bit_count, table_count = 0, 1
    if vector_count > MAX_EXHAUSTIVE_COUNT:
        bit_count = math.ceil(math.log2(vector_count / BUCKET_SIZE))
        table_count = math.ceil(math.log(MAX_MISS_RATE) / math.log1p(-(BIT_AGREEMENT**bit_count)))
    shape = table_count, dimension, bit_count
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _search_hash_table(
    queries: Floats, signatures: Floats, groups: Indices, planes: Floats
) -> tuple[Indices, Floats]:
    """Return each query's best signature with its hash in another group, and their similarity."""
    matches = np.arange(len(queries))
    buckets = _split_by_hash(queries, planes), _split_by_hash(signatures, planes)
    for bucket_rows, bucket_columns in zip(*buckets, strict=True):
        columns = bucket_columns[:MAX_EXHAUSTIVE_COUNT]
        for start in range(0, len(bucket_rows) if len(columns) else 0, BATCH_SIZE):
            rows = bucket_rows[start : start + BATCH_SIZE]
            similarities = queries.take(rows, axis=0) @ signatures.take(columns, axis=0).T
            similarities[groups[rows][:, None] == groups[columns]] = 0
            matches[rows] = columns[similarities.argmax(axis=1)]
    similarities = np.einsum("ij,ij->i", queries, signatures[matches])
    return matches, similarities * (groups != groups[matches])


def _split_by_hash(vectors: Floats, planes: Floats) -> list[Indices]:
    bit_count = planes.shape[1]
    hashes = (vectors @ planes > 0) @ (1 << np.arange(bit_count, dtype=np.uint16))
    order = np.argsort(hashes, kind="stable")
    ends = np.bincount(hashes, minlength=1 << bit_count).cumsum().tolist()
    return [order[start:end] for start, end in pairwise([0, *ends])]
