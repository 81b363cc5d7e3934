"""Results of the gate, which compares a candidate with the live release."""

from enum import StrEnum
from typing import Annotated

from kgcover.common.records import StoredRecord, stored_as
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.registry.manifest import Action
from kgcover.settings import ReleaseSettings


class GateFailure(StrEnum):
    """A way in which a candidate is clearly worse than the live release.

    The values are stored in held.json and printed as JSON, so they must not be reworded.
    """

    LOWER_MRR = "it ranks true answers lower"
    LARGER_SETS = "its sets are larger"
    UNDERTRAINED_EMBEDDING = "its embedding has learnt far less"


class GateMetrics(StoredRecord):
    """One model's metrics on the gate's triples.

    Attributes:
        mrr: Mean reciprocal rank under the full score.
        embedding_mrr: MRR of the embedding model alone, without reranker features.
        chance_mrr: Expected MRR of a random ranking.
        mean_size: Mean set size at the threshold that gives the target coverage.
    """

    mrr: Annotated[float, stored_as("mrr")]
    embedding_mrr: Annotated[float, stored_as("embedding_mrr")]
    chance_mrr: Annotated[float, stored_as("chance_mrr")]
    mean_size: Annotated[float, stored_as("size")]


class GateResult(StoredRecord):
    """A comparison on `triple_count` triples that neither model was trained on.

    The candidate passed if `failures` is empty.
    """

    triple_count: Annotated[int, stored_as("facts")]
    live: Annotated[GateMetrics, stored_as("live")]
    candidate: Annotated[GateMetrics, stored_as("candidate")]
    failures: Annotated[list[GateFailure], stored_as("faults")]


class HeldCandidate(StoredRecord):
    """The contents of releases/held.json: all that is needed to rebuild a held candidate.

    `new_triple_count` is the number of triples added since the live release was trained.
    """

    created: Annotated[str, stored_as("created")]
    action: Annotated[Action, stored_as("action")]
    cutoffs: Annotated[Cutoffs, stored_as("cutoffs")]
    settings: Annotated[ReleaseSettings, stored_as("settings")]
    data_checksum: Annotated[str, stored_as("data")]
    reverted_batches: Annotated[list[int], stored_as("reverted")]
    live_score_checksum: Annotated[str, stored_as("against")]
    new_triple_count: Annotated[int, stored_as("new_facts")]
    gate_result: Annotated[GateResult, stored_as("trial")]
