"""The gradient step of the native models: softmax cross-entropy, N3 regularization and Adagrad."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from kgcover.common.arrays import NamedArrays
from kgcover.models.examples import TrainingBatch
from kgcover.models.interactions import Interaction

# The weight of the auxiliary loss for predicting the relation from its two entities.
RELATION_LOSS_WEIGHT = 0.1
MIN_ENTITIES_FOR_THREADS = 1000


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def limit_threads(entity_count: int) -> Iterator[None]:
    """Limit torch and BLAS to one thread on a small graph, where waking threads costs more."""
    previous_count = torch.get_num_threads()
    is_small = entity_count < MIN_ENTITIES_FOR_THREADS
    torch.set_num_threads(1 if is_small else previous_count)
    try:
        with threadpool_limits(1 if is_small else None, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


class Trainer:
    """Updates the embedding tables of a native model.

    For each table name, "entities" and "groups" (directed relations), `state` holds the table
    itself, Adagrad's squared gradient sums as `<name>_sums`, and a learning rate multiplier per
    row as `<name>_rates`.
    """

    def __init__(self, interaction: Interaction, state: NamedArrays, regularization: float) -> None:
        self.interaction = interaction
        self.regularization = regularization
        self.device = select_device()
        self.state = {key: self._to_tensor(value) for key, value in state.items()}
        self._buffers: dict[str, Tensor] = {}

    def _to_tensor(self, array: Any) -> Tensor:
        tensor = torch.as_tensor(array, device=self.device)
        return tensor if tensor.is_floating_point() else tensor.long()

    def _matmul(self, buffer_name: str, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right` in the reused buffer `buffer_name`.

        On a CPU it uses NumPy's BLAS, which is up to 1.7 times faster than torch's.
        """
        size = left.shape[0] * right.shape[1]
        if buffer_name not in self._buffers or len(self._buffers[buffer_name]) < size:
            self._buffers[buffer_name] = torch.empty(size + size // 8, device=self.device)
        out = self._buffers[buffer_name][:size].view(left.shape[0], -1)
        if out.is_cuda:
            return torch.mm(left, right, out=out)
        np.matmul(left.numpy(), right.numpy(), out=out.numpy())
        return out

    def _compute_n3(self, vectors: Tensor) -> Tensor:
        """Return the N3 penalty of each of `vectors`: the sum of its components' cubed moduli."""
        squares = vectors * vectors
        if self.interaction.is_complex:
            squares = squares.view(len(vectors), 2, -1).sum(1)
        return (squares * (squares + 1e-12).sqrt()).sum(1)

    def _compute_logit_gradient(self, logits: Tensor, batch: TrainingBatch) -> Tensor:
        """Overwrite `logits` [rows, candidates] with the cross-entropy gradient, and return it."""
        label_rows = self._to_tensor(batch.label_rows)
        label_indices = self._to_tensor(batch.label_indices)
        if batch.logq_correction is not None:
            correction = self._to_tensor(batch.logq_correction)
            anchor_indices = self._to_tensor(batch.anchor_indices)
            logits += correction
            # A row's own anchor and answers are always candidates, so they get no correction.
            rows = torch.arange(len(anchor_indices), device=self.device)
            logits[rows, anchor_indices] -= correction[anchor_indices]
            is_not_anchor = label_indices != anchor_indices[label_rows]
            logits[label_rows, label_indices] -= correction[label_indices] * is_not_anchor
        torch.softmax(logits, 1, out=logits).mul_(self._to_tensor(batch.weights)[:, None])
        logits[label_rows, label_indices] -= self._to_tensor(batch.label_weights)
        return logits

    def _compute_gradients(
        self, queries: Tensor, candidates: Tensor, batch: TrainingBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy gradients with respect to `queries` and `candidates`.

        Except for the L1 norm they are computed manually, because autograd copies each large block.
        """
        if self.interaction.norm == 1:
            inputs = queries.requires_grad_(), candidates.detach().requires_grad_()
            logits = -torch.cdist(*inputs, p=1)
            logit_gradient = self._compute_logit_gradient(logits.detach().clone(), batch)
            query_gradient, candidate_gradient = torch.autograd.grad(logits, inputs, logit_gradient)
            return query_gradient, candidate_gradient
        logits = self._matmul("logits", queries, candidates.T)
        if self.interaction.norm == 2:
            logits.mul_(-2).add_((candidates * candidates).sum(1))
            logits.add_((queries * queries).sum(1)[:, None])
            distances = logits.clamp_(min=1e-4).sqrt_()
            logit_gradient = self._compute_logit_gradient(-distances, batch).div_(distances)
        else:
            logit_gradient = self._compute_logit_gradient(logits, batch)
        query_gradient = self._matmul("queries", logit_gradient, candidates)
        candidate_gradient = self._matmul("table", logit_gradient.T, queries)
        if self.interaction.norm == 2:
            query_gradient.addcmul_(logit_gradient.sum(1)[:, None], queries, value=-1)
            candidate_gradient.addcmul_(logit_gradient.sum(0)[:, None], candidates, value=-1)
        return query_gradient, candidate_gradient

    def _apply_adagrad(
        self, table_name: str, rows: Tensor | None, gradient: Tensor, learning_rate: float
    ) -> None:
        """Update the given `rows` of a table, or all if it is None. `gradient` is overwritten."""
        table = self.state[table_name]
        squared_sums = self.state[f"{table_name}_sums"]
        lr_multipliers = self.state[f"{table_name}_rates"]
        if rows is None:
            denominator = squared_sums.addcmul_(gradient, gradient).sqrt().add_(1e-10)
            gradient.mul_(lr_multipliers[:, None])
            table.addcdiv_(gradient, denominator, value=-learning_rate)
        else:
            squares = squared_sums.index_select(0, rows).addcmul_(gradient, gradient)
            squared_sums.index_copy_(0, rows, squares)
            gradient.div_(squares.sqrt_().add_(1e-10))
            gradient.mul_(lr_multipliers[rows, None] * -learning_rate)
            table.index_add_(0, rows, gradient)

    def _select_candidates(self, batch: TrainingBatch) -> tuple[Tensor | None, Tensor]:
        """Return the ids of the entities in the softmax (None for all), and their embeddings."""
        if batch.candidate_ids is None:
            return None, self.state["entities"]
        candidate_ids = self._to_tensor(batch.candidate_ids)
        return candidate_ids, self.state["entities"].index_select(0, candidate_ids)

    def _select_relations(self, batch: TrainingBatch) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the relations that get a gradient.

        Returns:
            Their ids (None for all), their embeddings, and each query's index among them.
        """
        relation_ids = self._to_tensor(batch.relation_ids)
        # Only the relation prediction loss has a gradient for relations outside the batch.
        if self.interaction.compute_pair:
            return None, self.state["groups"].detach(), relation_ids
        unique_ids, indices = relation_ids.unique(return_inverse=True)
        return unique_ids, self.state["groups"][unique_ids], indices

    def train_step(self, batch: TrainingBatch, learning_rate: float) -> None:
        """Update both embedding tables with one gradient step on `batch`."""
        interaction = self.interaction
        candidate_ids, candidates = self._select_candidates(batch)
        relation_ids, relation_table, relation_indices = self._select_relations(batch)
        # The regularization and relation prediction terms use only the first answer of each row.
        first_labels = np.searchsorted(batch.label_rows, np.arange(len(batch.anchor_indices)))
        entity_indices = self._to_tensor(
            np.concatenate([batch.anchor_indices, batch.label_indices[first_labels]])
        )
        entities = candidates.index_select(0, entity_indices).requires_grad_()
        anchors, answers = entities.chunk(2)
        relations = relation_table.requires_grad_().index_select(0, relation_indices)
        queries = interaction.compute_query(torch, anchors, relations)
        query_gradient, candidate_gradient = self._compute_gradients(
            queries.detach(), candidates, batch
        )

        losses = self.regularization * self._compute_n3(entities).view(2, -1).sum(0)
        if interaction.compute_pair:
            logits = interaction.compute_pair(torch, anchors, answers) @ relation_table.T
            relation_losses = torch.nn.functional.cross_entropy(
                logits, relation_indices, reduction="none"
            )
            losses += RELATION_LOSS_WEIGHT * relation_losses
            losses += self.regularization * self._compute_n3(relations)
        elif not interaction.norm:
            losses += self.regularization * self._compute_n3(queries)
        # The first term backpropagates the cross-entropy's `query_gradient` to the embeddings.
        loss = (queries * query_gradient).sum() + losses @ self._to_tensor(batch.weights)
        entity_gradient, relation_gradient = torch.autograd.grad(loss, (entities, relation_table))
        candidate_gradient.index_add_(0, entity_indices, entity_gradient)
        self._apply_adagrad("entities", candidate_ids, candidate_gradient, learning_rate)
        self._apply_adagrad("groups", relation_ids, relation_gradient, learning_rate)
