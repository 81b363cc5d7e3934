"""Human-readable explanations of an answer, from the embedding, the text and graph paths."""

import numpy as np

from kgcover.data.queries import Queries
from kgcover.inference.vocabulary import Vocabulary
from kgcover.scoring.features.mining import hash_path
from kgcover.scoring.scorer import Scorer

MAX_SHOWN_PATHS = 2
MAX_INTERMEDIATE_ENTITIES = 200
MIN_PATH_CONFIDENCE = 0.01


class Explainer:
    """Explains the answers of one query."""

    def __init__(
        self, scorer: Scorer, query: Queries, entities: Vocabulary, predicates: Vocabulary
    ) -> None:
        self.adjacency = scorer.adjacency
        self.entities = entities
        self.predicates = predicates
        self.anchor_id = int(query.anchor_ids[0])
        self.relation_id = int(query.relation_ids[0])
        self.logits = scorer.mask_non_candidates(scorer.compute_model_logits(query), query)[0]
        self.has_model_score = scorer.has_embedding & scorer.has_embedding[self.anchor_id]
        bundle = scorer.reranker_bundle
        self.path_confidences = bundle.rules.build_path_table(self.relation_id) if bundle else None
        self.text_explainer = None
        if scorer.uses_text:
            # Imported lazily: it loads scipy.sparse, which would slow the start of every `ask`.
            from kgcover.inference.text_explanations import TextExplainer

            self.text_explainer = TextExplainer(scorer, query, entities.table)

    def _format_edge(self, relation_id: int, entity_id: int) -> str:
        """Format an edge of `relation_id` that ends at `entity_id`, as an arrow and a name."""
        predicate_name = self.predicates.get_display_name(relation_id // 2)
        entity_name = self.entities.get_display_name(entity_id)
        is_inverse = relation_id % 2 == 1
        arrow = f"<-{predicate_name}-" if is_inverse else f"-{predicate_name}->"
        return f" {arrow} {entity_name}"

    def _get_relations_by_neighbor(self, entity_id: int) -> dict[int, list[int]]:
        """Map each neighbor of `entity_id` to the directed relations that lead to it."""
        edge_slice = slice(*self.adjacency.indptr[entity_id : entity_id + 2])
        relations_by_neighbor: dict[int, list[int]] = {}
        for neighbor_id, relation_id in zip(
            self.adjacency.neighbor_ids[edge_slice].tolist(),
            self.adjacency.relation_ids[edge_slice].tolist(),
            strict=True,
        ):
            relations_by_neighbor.setdefault(neighbor_id, []).append(relation_id)
        return relations_by_neighbor

    def _describe_embedding_rank(self, answer_id: int) -> str:
        if not self.has_model_score[answer_id]:
            return "no embedding rank: this entity or the query entity is new since training"
        return f"rank {np.count_nonzero(self.logits >= self.logits[answer_id])} by the embedding"

    def _find_paths(
        self, answer_id: int, answer_edges: dict[int, list[int]]
    ) -> list[tuple[float, str]]:
        """Return (confidence, text) for the paths of one or two edges from anchor to `answer_id`.

        `answer_edges` maps each neighbor of the answer to the directed relations that lead to it.
        """
        assert self.path_confidences is not None
        anchor_edges = self._get_relations_by_neighbor(self.anchor_id)
        paths = []
        for relation_id in anchor_edges.get(answer_id, []):
            confidence = self.path_confidences[hash_path(relation_id, -1)]
            paths.append((confidence, self._format_edge(relation_id, answer_id)))
        # As in scoring, paths that return to the anchor are ignored.
        if answer_id == self.anchor_id:
            return paths
        intermediate_ids = (anchor_edges.keys() & answer_edges.keys()) - {self.anchor_id, answer_id}
        for intermediate_id in sorted(intermediate_ids)[:MAX_INTERMEDIATE_ENTITIES]:
            last_relations = [relation_id ^ 1 for relation_id in answer_edges[intermediate_id]]
            for first_relation in anchor_edges[intermediate_id]:
                first_edge = self._format_edge(first_relation, intermediate_id)
                for last_relation in last_relations:
                    confidence = self.path_confidences[hash_path(first_relation, last_relation)]
                    last_edge = self._format_edge(last_relation, answer_id)
                    paths.append((confidence, first_edge + last_edge))
        return paths

    def explain_answer(self, answer_id: int) -> list[str]:
        """Return the explanation lines for `answer_id`.

        They give its embedding rank and, if the release has a reranker, any support from text, its
        frequency as an answer, and the most confident paths of one or two edges from the anchor.
        """
        lines = [self._describe_embedding_rank(answer_id)]
        if self.path_confidences is None:
            return lines
        if self.text_explainer:
            lines += self.text_explainer.explain_answer(answer_id)
        answer_edges = self._get_relations_by_neighbor(answer_id)
        inverse_relation_id = self.relation_id ^ 1
        triple_count = sum(ids.count(inverse_relation_id) for ids in answer_edges.values())
        if triple_count:
            noun = "triple" if triple_count == 1 else "triples"
            lines.append(f"answers this predicate in {triple_count} known {noun}")
        paths = self._find_paths(answer_id, answer_edges)
        anchor_name = self.entities.get_display_name(self.anchor_id)
        return lines + [
            f"{anchor_name}{path_text} (such a path ends in an answer {confidence:.0%} of the time)"
            for confidence, path_text in sorted(paths, reverse=True)[:MAX_SHOWN_PATHS]
            if confidence >= MIN_PATH_CONFIDENCE
        ]
