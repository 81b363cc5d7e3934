"""Explaining how entity text contributed to an answer's score."""

import math

import numpy as np
import polars as pl

from kgcover.common.formatting import format_list
from kgcover.data.queries import Queries
from kgcover.models.text.entity_texts import build_texts
from kgcover.models.text.terms import hash_term, tokenize_texts
from kgcover.scoring import features
from kgcover.scoring.features import text_features
from kgcover.scoring.reranker.network import compute_reranker_logits
from kgcover.scoring.scorer import Scorer

# Text supports an answer if it makes the answer this many times as likely as the median text
# features would.
MIN_LIKELIHOOD_RATIO = 2
# The median is taken over at most this many evenly spaced entities.
MEDIAN_SAMPLE_SIZE = 1000
MAX_SHARED_WORDS = 3
# Minimum product of a word's weights in the two texts for the word to be listed.
MIN_WORD_CONTRIBUTION = 0.01


class TextExplainer:
    """Explains the contribution of text to the answers of one query.

    Attributes:
        entity_table: The release's table of entity labels and texts.
        text_model_scores: Each entity's text model score; -inf if it is not a candidate.
        logit_gains: Each entity's reranker logit, minus its logit with median text features.
    """

    def __init__(self, scorer: Scorer, query: Queries, entity_table: pl.DataFrame) -> None:
        assert scorer.reranker_bundle and scorer.reranker_bundle.text_index
        self.text_index = scorer.reranker_bundle.text_index
        self.entity_table = entity_table
        self.anchor_id = int(query.anchor_ids[0])
        relation_id = int(query.relation_ids[0])
        ((query_features, entity_features, _),) = scorer.iter_features(query)
        text_rows = entity_features[features.GRAPH_FEATURE_COUNT :]
        self.text_model_scores = scorer.mask_non_candidates(
            text_rows[[text_features.TEXT_MODEL_LOG_PROB]], query
        )[0]
        actual_logits, baseline_logits = np.empty((2, entity_features.shape[1]), np.float32)
        compute_reranker_logits(
            scorer.runtime.weights, relation_id, query_features, entity_features, actual_logits
        )
        stride = 1 + text_rows.shape[1] // MEDIAN_SAMPLE_SIZE
        text_rows[:] = np.median(text_rows[:, ::stride], 1, keepdims=True)
        compute_reranker_logits(
            scorer.runtime.weights, relation_id, query_features, entity_features, baseline_logits
        )
        self.logit_gains = actual_logits - baseline_logits

    def _find_shared_words(self, answer_id: int) -> list[str]:
        """Return the words that add most to the text similarity of the anchor and `answer_id`.

        Words are spelled as in the answer's text.
        """
        anchor_weights = self.text_index.get_word_weights(self.anchor_id)
        answer_weights = self.text_index.get_word_weights(answer_id)
        answer_text = " ".join(build_texts(self.entity_table[answer_id]).row(0))
        words = tokenize_texts(pl.Series([answer_text]))
        word_by_key = {
            hash_term(term): word for word, term in reversed(words.select("word", "term").rows())
        }
        contributions = {
            word_by_key[key]: anchor_weights[key] * answer_weights[key]
            for key in word_by_key.keys() & anchor_weights.keys() & answer_weights.keys()
        }
        ranked_words = sorted(contributions, key=lambda word: (-contributions[word], word))
        top_words = ranked_words[:MAX_SHARED_WORDS]
        return [word for word in top_words if contributions[word] >= MIN_WORD_CONTRIBUTION]

    def explain_answer(self, answer_id: int) -> list[str]:
        """Return one explanation line if text supports `answer_id`, and an empty list otherwise."""
        if (
            self.logit_gains[answer_id] < math.log(MIN_LIKELIHOOD_RATIO)
            or not self.text_index.has_text[answer_id]
        ):
            return []
        rank = np.count_nonzero(self.text_model_scores >= self.text_model_scores[answer_id])
        words = [repr(word) for word in self._find_shared_words(answer_id)]
        shared_words_clause = f", and both texts contain {format_list(words)}" if words else ""
        return [f"supported by text: rank {rank:,} by the text model{shared_words_clause}"]
