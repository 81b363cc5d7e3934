"""Names, row indices and scales of the graph features.

Each constant is a row index into a feature matrix of shape [features, candidates]. In the
comments, "the relation" is the query's directed relation.

To add a graph feature:

1. In this module, append its name to FEATURE_NAMES and to a family in FEATURE_FAMILIES, and define
   its row constant. If its values are counts or small probabilities, add it to _SCALE_BY_FEATURE.
2. Write its row of `buffers.raw_features` in `extraction.write_anchor_features`, which runs once
   for each query. Read only the edges with a time of at most the query's.
3. The IVF path never visits all entities, so also write the row for the retrieved candidates in
   `ivf_kernel.score_block_ivf`. DIFFUSION_COSINE is an example of steps 2 and 3.
4. Delete Numba's cache files (*.nbi and *.nbc). They do not notice a change in another module.

Training and distillation take the feature count from here, and need no change. Never reorder the
rows: a release stores its weights by row. `Reranker.to_kernel_weights` pads an earlier release's
weights with zeros, but only at the end, so releases with text features or with a `Retriever` also
need a migration that inserts a zero column. Text features are in `text_features`.
"""

import numpy as np

# The features of each family. `score.without` can exclude any family except `model`.
FEATURE_FAMILIES = {
    "model": ("MODEL_LOG_PROB", "IS_UNSEEN"),
    "frequency": ("ANSWER_COUNT", "IS_ANSWER", "DEGREE"),
    "type": ("COOCCURRENCE_MEAN", "COOCCURRENCE_MAX", "COOCCURRENCE_RIDGE"),
    "recency": ("RECENCY", "ANSWER_RECENCY", "LINK_RECENCY"),
    "link": ("IS_LINKED", "LINK_CONFIDENCE", "LINK_RECENCY"),
    "rules": ("RULE_MAX", "RULE_SUM"),
    "proximity": ("IS_ANCHOR", "WALK_2_HOPS", "WALK_3_HOPS", "WALK_4_PLUS_HOPS"),
    "peers": ("PEER_ANSWER_MASS",),
    "region": ("DIFFUSION_COSINE",),
}
# The feature names, in row order.
FEATURE_NAMES = (
    "MODEL_LOG_PROB",
    "IS_UNSEEN",
    "ANSWER_COUNT",
    "IS_ANSWER",
    "DEGREE",
    "COOCCURRENCE_MEAN",
    "COOCCURRENCE_MAX",
    "COOCCURRENCE_RIDGE",
    "RECENCY",
    "ANSWER_RECENCY",
    "IS_ANCHOR",
    "IS_LINKED",
    "LINK_CONFIDENCE",
    "LINK_RECENCY",
    "RULE_MAX",
    "RULE_SUM",
    "WALK_2_HOPS",
    "WALK_3_HOPS",
    "WALK_4_PLUS_HOPS",
    "PEER_ANSWER_MASS",
    "DIFFUSION_COSINE",
)
GRAPH_FEATURE_COUNT = len(FEATURE_NAMES)

MODEL_LOG_PROB = 0  # The model's log-probability, rescaled by MODEL_SCALE.
IS_UNSEEN = 1  # The model never saw the anchor or the candidate.
ANSWER_COUNT = 2  # Context triples in which the candidate answers the relation.
IS_ANSWER = 3  # Whether there is any such triple.
DEGREE = 4  # Visible edges of the candidate.
COOCCURRENCE_MEAN = 5  # Mean P(answers the relation | has r) over the candidate's relations r.
COOCCURRENCE_MAX = 6  # The maximum of the same probabilities.
COOCCURRENCE_RIDGE = 7  # A ridge regression of the same event on all those relations.
RECENCY = 8  # Sum of the recency weights of the candidate's edges.
ANSWER_RECENCY = 9  # The same sum over the edges in which it answers the relation.
IS_ANCHOR = 10  # The candidate is the anchor.
IS_LINKED = 11  # An edge joins the anchor and the candidate.
LINK_CONFIDENCE = 12  # Square root of the highest rule confidence among such edges.
LINK_RECENCY = 13  # The highest recency weight among such edges.
RULE_MAX = 14  # The highest rule confidence among two-hop paths from the anchor.
RULE_SUM = 15  # The sum of those confidences.
WALK_2_HOPS = 16  # Random-walk mass from the anchor after two hops.
WALK_3_HOPS = 17  # After three hops.
WALK_4_PLUS_HOPS = 18  # Summed over the fourth and later hops.
PEER_ANSWER_MASS = 19  # Two-hop mass of the entities that have the candidate as an answer.
DIFFUSION_COSINE = 20  # Cosine between the anchor's and the candidate's diffusion embeddings.

# MODEL_LOG_PROB is 1 + log-probability / MODEL_SCALE, which is near the other features' range.
MODEL_SCALE = 8.0
# These features are log-compressed to about log2(1 + scale * value) / 8. The others have scale 0,
# and are used as they are.
_SCALE_BY_FEATURE = {
    ANSWER_COUNT: 1,
    DEGREE: 1,
    COOCCURRENCE_MEAN: 500,
    COOCCURRENCE_MAX: 100,
    COOCCURRENCE_RIDGE: 30,
    RECENCY: 4,
    ANSWER_RECENCY: 4,
    RULE_MAX: 200,
    RULE_SUM: 200,
    WALK_2_HOPS: 100_000,
    WALK_3_HOPS: 100_000,
    WALK_4_PLUS_HOPS: 100_000,
    PEER_ANSWER_MASS: 100_000,
}
FEATURE_SCALES = np.array(
    [_SCALE_BY_FEATURE.get(row, 0) for row in range(GRAPH_FEATURE_COUNT)], np.float32
)
