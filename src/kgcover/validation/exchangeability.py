"""Two-sample tests of calibration against test scores, with family-wise error control.

The descriptive statistics help to explain a failed test, and do not affect its result.
"""

import numpy as np
import polars as pl
from scipy import stats

from kgcover.common.arrays import FloatArray, split_indices_by_group
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.data.triples import Role, TripleSet

MIN_TRIPLES_PER_SPLIT = 5
# The fractions of the significance level that the two tests get.
TAIL_TEST_WEIGHT = 0.75
KS_TEST_WEIGHT = 1 - TAIL_TEST_WEIGHT


def compute_two_sample_p_value(
    calibration_scores: FloatArray, test_scores: FloatArray, target_coverage: float
) -> float:
    """Return a p-value for the hypothesis that both samples come from one distribution.

    A weighted Bonferroni correction combines a Kolmogorov-Smirnov test with an exact test for an
    excess of test scores in the upper tail. Coverage is lost in that tail, where the
    Kolmogorov-Smirnov test has little power.
    """
    pooled_scores = np.concatenate([calibration_scores, test_scores])
    tail_threshold = np.quantile(pooled_scores, max(0.5, 2 * target_coverage - 1), method="lower")
    tail_count = np.count_nonzero(pooled_scores > tail_threshold)
    tail_p_value = stats.hypergeom.sf(
        np.count_nonzero(test_scores > tail_threshold) - 1,
        len(pooled_scores),
        tail_count,
        len(test_scores),
    )
    ks_p_value = stats.ks_2samp(calibration_scores, test_scores).pvalue
    return float(min(1, tail_p_value / TAIL_TEST_WEIGHT, ks_p_value / KS_TEST_WEIGHT))


def _group_scores_by_relation(data: CalibrationScores, relation_count: int) -> pl.Series:
    """Return a list column with the scores of each directed relation."""
    relation_rows = split_indices_by_group(data.group_ids, relation_count)
    score_lists = [data.scores[rows].tolist() for rows in relation_rows]
    return pl.Series(score_lists, dtype=pl.List(pl.Float64))


def build_score_table(
    calibration: CalibrationScores, test: CalibrationScores, relations: pl.DataFrame
) -> pl.DataFrame:
    """Add to `relations` the list columns `calibration` and `test`, and the id column `group`.

    `relations` has one row per directed relation, in id order, and must have a `target` column.
    """
    return relations.with_columns(
        calibration=_group_scores_by_relation(calibration, relations.height),
        test=_group_scores_by_relation(test, relations.height),
        group=pl.int_range(pl.len()),
    )


def compute_exchangeability_p_values(scores: pl.DataFrame) -> pl.DataFrame:
    """Test each row of `scores`, a table from `build_score_table`, and add its p-values.

    Rows with fewer than MIN_TRIPLES_PER_SPLIT calibration or test triples are dropped.
    `adjusted_p_value` has a Bonferroni correction weighted by the row's fraction of the test
    triples, so that the many small relations, which have no power, use little of the significance
    level.
    """
    table = scores.with_columns(
        calibration_facts=pl.col("calibration").list.len(), test_facts=pl.col("test").list.len()
    ).filter(pl.min_horizontal("calibration_facts", "test_facts") >= MIN_TRIPLES_PER_SPLIT)
    input_columns = ("calibration", "test", "target")
    p_values = [
        compute_two_sample_p_value(np.array(calibration_scores), np.array(test_scores), target)
        for calibration_scores, test_scores, target in table.select(input_columns).rows()
    ]
    table = table.drop(input_columns).with_columns(p_value=pl.Series(p_values, dtype=pl.Float64))
    weight = pl.col("test_facts") / pl.col("test_facts").sum()
    return table.with_columns(adjusted_p_value=(pl.col("p_value") / weight).clip(upper_bound=1))


def compute_split_diagnostics(holdout: TripleSet) -> pl.DataFrame:
    """Return one row per predicate id, with statistics of its calibration and its test triples.

    A triple's degree is the smaller training degree of its two entities. The statistics are the
    median degree, the fraction with degree 0, the median batch, and the predicate's fraction of
    the split.
    """
    entity_degrees = np.bincount(
        holdout.get_triples(Role.TRAINING)[:, ::2].ravel(), minlength=holdout.entity_count
    )
    diagnostics = pl.DataFrame({"id": np.arange(holdout.predicate_count, dtype=np.int32)})
    for role in (Role.CALIBRATION, Role.TEST):
        split_name = role.name.lower()
        triple_set = holdout.filter_rows(holdout.role == role)
        min_degrees = entity_degrees[triple_set.triples[:, ::2]].min(1)
        table = pl.DataFrame(
            {"id": triple_set.triples[:, 1], "degree": min_degrees, "time": triple_set.time}
        )
        summary = table.group_by("id").agg(
            pl.col("degree").median().alias(f"{split_name}_median_degree"),
            (pl.col("degree") == 0).mean().round(3).alias(f"{split_name}_unknown_share"),
            pl.col("time").median().alias(f"{split_name}_median_batch"),
            (pl.len() / max(1, table.height)).round(4).alias(f"{split_name}_predicate_share"),
        )
        diagnostics = diagnostics.join(summary, on="id", how="left")
    return diagnostics
