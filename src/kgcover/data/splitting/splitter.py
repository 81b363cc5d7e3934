"""Assignment of triples to the training, validation, calibration and test roles."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kgcover.common.arrays import BoolArray, IntArray, compute_group_minimum, is_in
from kgcover.data.queries import INFINITE_TIME
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.data.splitting.equivalence_classes import (
    EquivalenceClasses,
    compute_equivalence_keys,
    detect_inverse_predicates,
)
from kgcover.data.triple_log import GraphSnapshot, TripleLog
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError, format_suggestion
from kgcover.settings import SplitSettings

# The per-predicate count below which neither the scoring budget nor test triples reduce a window.
MIN_CALIBRATION_TRIPLES = 19
WINDOW_TO_TEST_RATIO = 5
MIN_GRAPH_TRIPLES = 50
MAX_PREDICATES = 50_000
# The limit on held-out triples * entities, which bounds the cost of calibration scoring.
SCORING_BUDGET = 2e10


def compute_window_size(calibration_count: IntArray | int) -> IntArray:
    """Return the window size that leaves `calibration_count` triples after the test triples."""
    count = np.asarray(calibration_count)
    return np.where(
        count > MIN_CALIBRATION_TRIPLES, count + count // (WINDOW_TO_TEST_RATIO - 1), count
    )


def _format_proposed_advice(proposed_batches: list[int]) -> str:
    if not proposed_batches:
        return ""
    numbers = " ".join(map(str, proposed_batches))
    return (
        " Proposed triples cannot be held out. "
        f"If they were found without kgcover, run `kgcover mark --independent {numbers}`."
    )


def _check_graph_size(graph: GraphSnapshot) -> None:
    """Raise InputError if `graph` has too few triples or too many predicates to be split."""
    if (triple_count := np.count_nonzero(~graph.is_retracted)) < MIN_GRAPH_TRIPLES:
        raise InputError(
            f"The graph is too small: it has {triple_count} triples, and a release needs "
            f"at least {MIN_GRAPH_TRIPLES}. Add more with `kgcover add FILE`."
        )
    if graph.predicate_count > MAX_PREDICATES:
        raise InputError(
            f"The graph has {graph.predicate_count:,} predicates, over the limit of "
            f"{MAX_PREDICATES:,}. Are the columns in the order head, predicate, tail?"
        )


@dataclass
class Splitter:
    """Splits a triple log at the given cut-offs.

    Attributes:
        cutoffs: Cut-offs that have been pinned with `Cutoffs.pin_batches`.
        parent: The `Splitter.training` triples of the parent model.
        review_excluded: Triples [n, 3] that are excluded from calibration, because they are easier
            than those still missing after reviews.

    Raises:
        InputError: If the cut-offs exceed the log, the graph has too few triples or too many
            predicates, or `split.mirrors` names an unknown predicate.
    """

    log: TripleLog
    cutoffs: Cutoffs
    settings: SplitSettings
    parent: TripleSet | None = None
    review_excluded: IntArray | None = None

    def __post_init__(self) -> None:
        self.last_training_batch = self.cutoffs.last_training_batch
        self.predicate_id_by_label = {
            label: predicate_id for predicate_id, label in enumerate(self.log.predicate_labels)
        }
        last_batch = max(self.cutoffs.last_scored_batch, self.cutoffs.last_context_batch or 0)
        if last_batch > self.log.last_batch:
            raise InputError(
                f"The cut-offs refer to batch {last_batch}, "
                f"but data/ ends at batch {self.log.last_batch}. "
                "If this is a fresh clone, run `dvc pull --allow-missing`."
            )
        graph = self.log.build_snapshot(self.last_training_batch)
        _check_graph_size(graph)
        if self.settings.mirrors == "detect":
            self.inverse_predicates = detect_inverse_predicates(graph.triples[~graph.is_retracted])
        else:
            predicate_ids = [
                self._get_predicate_id(label, "split.mirrors")
                for pair in self.settings.mirrors
                for label in pair
            ]
            self.inverse_predicates = np.array(predicate_ids, np.int32).reshape(-1, 2)
        self._classes_by_batch = {self.last_training_batch: self._build_classes(graph)}

    def copy_with_cutoffs(self, cutoffs: Cutoffs) -> Splitter:
        """Return a copy with other calibration and context cut-offs, reusing the training split."""
        splitter = copy(self)
        splitter.cutoffs = cutoffs
        return splitter

    def _get_predicate_id(self, label: str, setting_name: str) -> int:
        if label not in self.predicate_id_by_label:
            suggestion = format_suggestion(label, self.predicate_id_by_label)
            raise InputError(f"{setting_name}: the graph has no predicate {label!r}.{suggestion}")
        return self.predicate_id_by_label[label]

    def _build_classes(
        self, graph: GraphSnapshot, extensions: IntArray | None = None
    ) -> EquivalenceClasses:
        last_snapshot_batch = self.cutoffs.last_snapshot_batch or 0
        seed = self.settings.seed
        return EquivalenceClasses(
            self.log, graph, self.inverse_predicates, last_snapshot_batch, seed, extensions
        )

    def get_equivalence_classes(self, last_batch: int) -> EquivalenceClasses:
        """Return the equivalence classes of the graph as of `last_batch`. The result is cached."""
        if last_batch not in self._classes_by_batch:
            # Triples are masked only at the training cut-off, so later batches are not extensions.
            extensions = self._classes_by_batch[self.last_training_batch].extension_times
            self._classes_by_batch[last_batch] = self._build_classes(
                self.log.build_snapshot(last_batch), extensions
            )
        return self._classes_by_batch[last_batch]

    def _match_equivalent(self, classes: EquivalenceClasses, triples: IntArray) -> BoolArray:
        """Return a mask of the triples in `classes` that are in `triples` or are their inverses."""
        return is_in(classes.keys, compute_equivalence_keys(triples, self.inverse_predicates))

    def _compute_quotas(
        self, classes: EquivalenceClasses, is_representative: BoolArray
    ) -> tuple[IntArray, IntArray]:
        """Return the number of triples to hold out, and to validate on, for each predicate."""
        settings = self.settings
        triple_counts = classes.count_triples_by_predicate(is_representative)
        max_holdout = SCORING_BUDGET / classes.graph.entity_count
        holdout_quotas = np.maximum(
            settings.held_out * triple_counts,
            np.minimum(compute_window_size(settings.enough), triple_counts / 5),
        )
        holdout_quotas = np.minimum(holdout_quotas, settings.most)
        holdout_quotas = np.maximum(
            holdout_quotas * min(1, max_holdout / holdout_quotas.sum()),
            min(MIN_CALIBRATION_TRIPLES, settings.enough),
        )
        for label, calibration_count in settings.enough_for.items():
            predicate_id = self._get_predicate_id(label, "split.enough_for")
            if predicate_id < len(triple_counts):
                window_size = compute_window_size(calibration_count)
                holdout_quotas[predicate_id] = max(holdout_quotas[predicate_id], window_size)
        # A finite threshold at 90% coverage needs 9 calibration triples. A predicate that cannot
        # supply them from half of its triples keeps most for training.
        holdout_quotas = np.minimum(
            holdout_quotas, np.where(triple_counts >= 18, triple_counts // 2, triple_counts // 5)
        )
        validation_quotas = np.minimum(
            np.maximum(settings.tuning * triple_counts, np.minimum(10, triple_counts / 10)),
            settings.most,
        )
        validation_quotas *= min(1, max_holdout / 4 / validation_quotas.sum())
        return holdout_quotas.astype(int), validation_quotas.astype(int)

    def _select_eligible(self, classes: EquivalenceClasses) -> tuple[BoolArray, IntArray, IntArray]:
        """Return a mask of the triples that may be withheld from training, and both quotas."""
        holdout_quotas, validation_quotas = self._compute_quotas(classes, classes.is_representative)
        eligible = classes.is_representative & classes.is_answerable
        eligible &= ~np.isin(classes.graph.batch, self.cutoffs.training.proposed_batches)
        if not len(classes.extension_times):
            return eligible, holdout_quotas, validation_quotas
        # Most of the newest extension must be used for training, and older triples must not
        # dilute it in the held-out set.
        is_recent = classes.prior_times >= classes.extension_times[-1]
        recent_holdout_quotas, recent_validation_quotas = self._compute_quotas(
            classes, classes.is_representative & is_recent
        )
        recent_quotas = recent_holdout_quotas + recent_validation_quotas
        eligible_recent = classes.select_newest(eligible & is_recent, recent_quotas)
        eligible = (eligible & ~is_recent) | eligible_recent
        min_quotas = np.minimum(holdout_quotas, MIN_CALIBRATION_TRIPLES)
        has_recent = classes.count_triples_by_predicate(is_recent) > 0
        holdout_quotas = np.where(
            has_recent, np.maximum(recent_holdout_quotas, min_quotas), holdout_quotas
        )
        return eligible, holdout_quotas, validation_quotas

    def _withhold_for_reused_model(
        self, classes: EquivalenceClasses, parent: TripleSet
    ) -> tuple[BoolArray, BoolArray]:
        """Return the held-out and validation masks if the parent's model is not trained further."""
        eligible, _, _ = self._select_eligible(classes)
        unseen = eligible & ~self._match_equivalent(classes, parent.triples)
        unseen_counts = classes.count_triples_by_predicate(unseen)
        validation_quotas = np.clip(unseen_counts - MIN_CALIBRATION_TRIPLES, 0, unseen_counts // 3)
        newest = classes.select_newest(unseen, unseen_counts - validation_quotas)
        validation = classes.expand_to_classes(unseen & ~newest)
        held_out = ~classes.graph.is_in(parent.get_triples(Role.TRAINING)) & ~validation
        return held_out, validation

    def _withhold_for_training(self, classes: EquivalenceClasses) -> tuple[BoolArray, BoolArray]:
        """Return the held-out and validation masks for a model that is yet to be trained."""
        graph = classes.graph
        entity_pairs = graph.triples[:, ::2]
        parent_seen = parent_trained = np.zeros(len(classes.keys), bool)
        if self.parent:
            parent_seen = self._match_equivalent(classes, self.parent.triples)
            trained_triples = self.parent.triples[self.parent.role != Role.VALIDATION]
            parent_trained = self._match_equivalent(classes, trained_triples)
        eligible, holdout_quotas, validation_quotas = self._select_eligible(classes)
        while True:
            held_out = classes.expand_to_classes(
                classes.select_newest(eligible & ~parent_seen, holdout_quotas)
            )
            validation = classes.expand_to_classes(
                classes.select_newest(eligible & ~held_out & ~parent_trained, validation_quotas)
            )
            withheld = held_out | validation
            trained_entity_ids = entity_pairs[~withheld & ~graph.is_retracted].ravel()
            is_embedded = np.bincount(trained_entity_ids, minlength=graph.entity_count) > 0
            # An entity whose triples are all withheld at random has no embedding, so make those
            # triples ineligible and select again.
            orphaned = withheld & classes.is_random_split & ~is_embedded[entity_pairs].all(1)
            if not (orphaned & eligible).any():
                return held_out, validation
            eligible = eligible & ~classes.expand_to_classes(orphaned)

    @cached_property
    def _frozen_roles(self) -> IntArray:
        """Each triple's role at the training cut-off. Held-out triples are UNASSIGNED."""
        classes = self.get_equivalence_classes(self.last_training_batch)
        if self.parent and self.cutoffs.training.reuse_parent:
            held_out, validation = self._withhold_for_reused_model(classes, self.parent)
        else:
            held_out, validation = self._withhold_for_training(classes)
        masks = [classes.graph.is_retracted, held_out, validation]
        roles = [Role.RETRACTED, Role.UNASSIGNED, Role.VALIDATION]
        return np.select(masks, roles, Role.TRAINING).astype(np.int8)

    def _build_triple_set(
        self, classes: EquivalenceClasses, roles: IntArray, rescoring_batch: IntArray | int = 0
    ) -> TripleSet:
        """Return the triples of `classes` with the given `roles`, masks and visibility limits."""
        frozen_classes = self.get_equivalence_classes(self.last_training_batch)
        withheld = (
            np.isin(self._frozen_roles, (Role.VALIDATION, Role.UNASSIGNED))
            & frozen_classes.is_random_split
        )
        is_masked = is_in(classes.keys, frozen_classes.keys[withheld]) & (roles != Role.TRAINING)
        # A triple held out at random has no time, so it sees the graph up to `rescoring_batch`.
        visible_until = np.where(
            classes.times > 0,
            classes.prior_times,
            np.maximum(self.cutoffs.last_snapshot_batch or 0, rescoring_batch),
        )
        visible_until = np.where(
            classes.in_extension, np.maximum(classes.times, rescoring_batch), visible_until
        ).astype(np.int32)
        graph = classes.graph
        return TripleSet(
            graph.triples,
            classes.times,
            visible_until,
            roles,
            is_masked,
            self.inverse_predicates,
            graph.entity_count,
            graph.predicate_count,
        )

    @cached_property
    def training(self) -> TripleSet:
        """The triples seen by the model or an ancestor. Only an ancestor saw the RETRACTED ones.

        The result does not depend on later batches or on the target coverage.
        """
        classes = self.get_equivalence_classes(self.last_training_batch)
        in_lineage = self._frozen_roles <= Role.VALIDATION
        if self.parent:
            in_lineage |= classes.graph.is_in(self.parent.triples) & classes.graph.is_retracted
        return self._build_triple_set(classes, self._frozen_roles).filter_rows(in_lineage)

    def compute_unknown_fraction(self) -> float:
        """Return the fraction of each predicate's newest 5% of triples with an unknown entity."""
        classes = self.get_equivalence_classes(self.last_training_batch)
        triple_counts = classes.count_triples_by_predicate(classes.is_representative)
        quotas = np.ceil(triple_counts / 20).astype(int)
        newest = classes.select_newest(classes.is_representative, quotas)
        return float((~classes.is_answerable[newest]).mean())

    def select_calibration_eligible(self, last_batch: int) -> BoolArray:
        """Return a mask of the triples up to `last_batch` that may be used for calibration.

        They are answerable class representatives of a trained predicate, in no proposed batch, and
        unseen by the model and its ancestors.
        """
        classes = self.get_equivalence_classes(last_batch)
        has_trained_predicate = np.isin(
            classes.predicate_ids, np.flatnonzero(self.training.get_trained_predicate_mask())
        )
        in_lineage = self._match_equivalent(classes, self.training.triples)
        independent = ~np.isin(classes.graph.batch, self.cutoffs.proposed_batches)
        return (
            classes.is_representative
            & classes.is_answerable
            & independent
            & has_trained_predicate
            & ~in_lineage
        )

    def _assign_roles(self, classes: EquivalenceClasses) -> IntArray:
        """Return each triple's role: RETRACTED, TRAINING, VALIDATION, or else UNASSIGNED."""
        masks = [
            classes.graph.is_retracted,
            classes.graph.is_in(self.training.get_triples(Role.TRAINING)),
            classes.graph.is_in(self.training.get_triples(Role.VALIDATION)),
        ]
        roles = [Role.RETRACTED, Role.TRAINING, Role.VALIDATION]
        return np.select(masks, roles, Role.UNASSIGNED).astype(np.int8)

    def _compute_visibility_limits(
        self, classes: EquivalenceClasses, held_out: BoolArray
    ) -> IntArray:
        """Return, for each predicate, the last batch visible to its randomly held-out triples.

        If the predicate also has enough triples held out by time, the limit is at most that of the
        newest of them, so that the scores of the two sets stay comparable.
        """
        is_temporal = held_out & ~classes.is_random_split
        last_visible = -compute_group_minimum(
            classes.predicate_ids[is_temporal],
            -classes.prior_times[is_temporal],
            classes.graph.predicate_count,
            0,
        )
        rescoring_batch = self.cutoffs.rescoring_batch
        return np.where(
            classes.count_triples_by_predicate(is_temporal) >= MIN_CALIBRATION_TRIPLES // 2,
            np.minimum(last_visible, rescoring_batch),
            rescoring_batch,
        )

    def _get_window_bounds(self, predicate_label: str) -> tuple[int, int, int]:
        """Return the first batch, last batch and size limit of a predicate's calibration window."""
        if window := self.cutoffs.windows.get(predicate_label):
            return window.first_batch, window.last_batch, window.max_triples
        return 0, self.last_training_batch, INFINITE_TIME

    def build_holdout(self) -> TripleSet:
        """Return the graph at the calibration cut-off, with calibration and test roles assigned.

        Raises:
            InputError: If no triple can be held out.
        """
        last_batch = self.cutoffs.last_scored_batch
        classes = self.get_equivalence_classes(last_batch)
        bounds = [self._get_window_bounds(label) for label in self.log.predicate_labels]
        first_batches, last_batches, quotas = np.array(bounds).T
        batches = classes.graph.batch
        eligible = self.select_calibration_eligible(last_batch)
        eligible &= batches >= first_batches[classes.predicate_ids]
        eligible &= batches <= last_batches[classes.predicate_ids]
        held_out = classes.select_newest(eligible, quotas)
        if self.review_excluded is not None:
            remaining = held_out & ~self._match_equivalent(classes, self.review_excluded)
            if remaining.any():
                held_out = remaining
        if not held_out.any():
            raise InputError(
                "The graph is too small or too sparse: no triple can be held out for calibration. "
                "This requires a predicate with at least 5 triples (18 to be calibrated on its own "
                "triples) whose entities also occur in other triples or, if the triples are dated, "
                "in earlier ones." + _format_proposed_advice(self.cutoffs.proposed_batches)
            )
        window_sizes = classes.count_triples_by_predicate(held_out)
        test_quotas = np.clip(
            window_sizes - MIN_CALIBRATION_TRIPLES, 0, window_sizes // WINDOW_TO_TEST_RATIO
        )
        roles = self._assign_roles(classes)
        roles[held_out] = Role.CALIBRATION
        roles[classes.select_newest(held_out, test_quotas)] = Role.TEST
        visibility_limits = self._compute_visibility_limits(classes, held_out)
        holdout = self._build_triple_set(classes, roles, visibility_limits[classes.predicate_ids])
        if first_batches.any():
            return replace(holdout, change_points=first_batches[: self.training.predicate_count])
        return holdout

    def build_context(self) -> TripleSet:
        """Return the graph that queries are answered from."""
        last_batch = max(self.cutoffs.last_context_batch or 0, self.cutoffs.last_scored_batch)
        classes = self.get_equivalence_classes(last_batch)
        return self._build_triple_set(classes, self._assign_roles(classes))
