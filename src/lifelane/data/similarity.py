"""Finding near-duplicate frames by the correlation of their thumbnails.

Large sets are searched through an inverted file index: each frame belongs to the cell of its
nearest pivot, and a query is compared with the frames of its PROBE_COUNT nearest cells. The search
is exhaustive up to PROBE_COUNT * CELL_SIZE frames.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MIN_CORRELATION = 0.95
CELL_SIZE = 1000
PROBE_COUNT = 4
BLOCK_SIZE = 2048


def _normalize_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return vectors whose dot products are correlations. A flat thumbnail correlates with none."""
    vectors = thumbnails.astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1)[:, None]
    return vectors


def _split_into_blocks(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + BLOCK_SIZE] for start in range(0, len(array), BLOCK_SIZE)]


def _find_cells(thumbnails: np.ndarray, pivots: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` nearest pivots of each thumbnail."""
    cells = []
    for block in _split_into_blocks(thumbnails):
        scores = _normalize_thumbnails(block) @ pivots.T
        nearest = scores.argmax(1)[:, None] if count == 1 else np.argsort(-scores, kind="stable")
        cells.append(nearest[:, :count])
    return np.concatenate(cells)


def _iter_correlations(
    queries: np.ndarray, targets: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of query indices, target indices and the matrix of their correlations."""
    if not (len(queries) and len(targets)):
        return
    pivots = _normalize_thumbnails(targets[::CELL_SIZE])
    target_cells = _find_cells(targets, pivots, 1)[:, 0]
    query_cells = _find_cells(queries, pivots, PROBE_COUNT)
    for cell in range(len(pivots)):
        query_indices = np.flatnonzero((query_cells == cell).any(1))
        for columns in _split_into_blocks(np.flatnonzero(target_cells == cell)):
            vectors = _normalize_thumbnails(targets[columns])
            for rows in _split_into_blocks(query_indices):
                yield rows, columns, _normalize_thumbnails(queries[rows]) @ vectors.T


def merge_labels(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the component `labels` after joining the items `first[i]` and `second[i]`."""
    edges = (np.ones(len(first), bool), (labels[first], labels[second]))
    graph = coo_array(edges, shape=(len(labels), len(labels)))
    return np.asarray(connected_components(graph, directed=False)[1][labels])


def merge_near_duplicates(labels: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Return the component `labels` after joining all near-duplicates."""
    for rows, columns, correlations in _iter_correlations(thumbnails, thumbnails):
        links = correlations > MIN_CORRELATION
        # Each round adds one edge per row, so a block of similar frames yields few edges.
        while (is_linked := links.any(1)).any():
            rows, links = rows[is_linked], links[is_linked]
            labels = merge_labels(labels, rows, columns[links.argmax(1)])
            links &= labels[rows, None] != labels[columns]
    return labels


def find_near_duplicates(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index of each query's most similar target, or -1 if none is a near-duplicate."""
    indices, maxima = np.full(len(queries), -1), np.full(len(queries), MIN_CORRELATION)
    for rows, columns, correlations in _iter_correlations(queries, targets):
        is_better = correlations.max(1) > maxima[rows]
        rows, correlations = rows[is_better], correlations[is_better]
        indices[rows], maxima[rows] = columns[correlations.argmax(1)], correlations.max(1)
    return indices
