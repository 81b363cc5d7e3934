"""Keys that tie each outcome to the threshold that produced it.

An outcome counts for every release with that threshold, so outcomes accumulate across refreshes.
"""

import numpy as np
import polars as pl

from kgcover.common.arrays import IntArray, hash_columns
from kgcover.common.files import compute_fingerprint
from kgcover.conformal.thresholds import Thresholds
from kgcover.registry.manifest import SCORE_FILES, ReleaseFile
from kgcover.registry.store import Release, ReleaseStore


def compute_threshold_keys(release: Release) -> IntArray:
    """Return a hash of each directed relation's target, threshold and score function."""
    checksums = [release.checksums[file] for file in SCORE_FILES]
    # Omit `text`: the reranker's checksum covers it, and existing ledgers' keys do not include it.
    settings = release.manifest.settings.score.model_dump(exclude={"text"})
    score_hash = int(compute_fingerprint([checksums, settings])[:15], 16)
    thresholds = Thresholds.load(release.get_verified_path(ReleaseFile.THRESHOLDS))
    target_coverages = np.array([guarantee.target_coverage for guarantee in release.guarantees])
    keys = hash_columns(
        score_hash,
        np.arange(len(target_coverages)),
        thresholds.rank_caps,
        thresholds.rank_floors,
        target_coverages.astype(np.float64).view(np.uint64),
        thresholds.max_scores.astype(np.float64).view(np.uint64),
    )
    return keys.view(np.int64)


def fill_threshold_keys(ledger: pl.DataFrame, release_store: ReleaseStore) -> pl.DataFrame:
    """Return `ledger` with null threshold keys filled in from each row's release.

    Rows in ledger format 1 store only a release name. If that release was pruned, the next one is
    used instead.
    """
    releases = release_store.list_releases()
    keys = ledger["thresholds"].clone()
    for name in ledger.filter(keys.is_null())["release"].unique():
        if release := next((release for release in releases if release.name >= name), None):
            rows = (keys.is_null() & (ledger["release"] == name)).arg_true()
            relation_ids = ledger["group"].gather(rows).to_numpy()
            keys.scatter(rows, compute_threshold_keys(release).take(relation_ids, mode="clip"))
    return ledger.with_columns(keys)
