"""Training, scoring and serialization of the embedding models."""

import tracemalloc

import numpy as np
import pytest
import torch
from graphs import make_clustered_training_set, make_random_triples

from kgcover import InputError, KgcoverError
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models import training
from kgcover.models.evaluation import compute_filtered_mrr
from kgcover.models.examples import TrainingExamples
from kgcover.models.interactions import INTERACTIONS
from kgcover.models.model import EmbeddingModel
from kgcover.models.pykeen_adapter import to_embedding_model, to_pykeen
from kgcover.models.serialization import load_model, save_model
from kgcover.models.trainer import Trainer
from kgcover.models.training import ParentModel, make_mrr_evaluator, train_model
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings, TrainSettings

NATIVE_MODELS = [*((name, {}) for name in INTERACTIONS), ("transe", {"scoring_fct_norm": 1})]
PYKEEN_MODELS = [
    (name, {}) for name in ("conve", "tucker", "pairre", "quate", "transh", "rgcn", "compgcn")
]


@pytest.mark.parametrize(("name", "options"), NATIVE_MODELS + PYKEEN_MODELS)
def test_scores_match_pykeen_predictions(tmp_path, name, options):
    triple_set = make_clustered_training_set(60, 1200)
    trained, _ = train_model(
        triple_set, TrainSettings(model=name, options=options, epochs=2, dimension=16)
    )
    save_model(trained, tmp_path / "model")
    model = load_model(tmp_path / "model")
    module = to_pykeen(trained) if isinstance(trained, EmbeddingModel) else trained.module
    triples = triple_set.get_triples(Role.VALIDATION)[:30]
    batch = torch.tensor(triples).long()
    queries = Queries.from_triples(triples)
    with torch.no_grad():
        expected = torch.cat(
            [module.predict_t(batch[:, :2]), module.predict_h(batch[:, 1:])]
        ).numpy()
    assert expected.std() > 0
    assert len(model.get_predicate_vectors()) == 3
    scores = model.compute_scores(queries.anchor_ids, queries.relation_ids)
    assert np.allclose(scores, expected, atol=2e-3, rtol=1e-3)
    if isinstance(model, EmbeddingModel):
        scores = to_embedding_model(module).compute_scores(queries.anchor_ids, queries.relation_ids)
        assert np.allclose(scores, expected, atol=2e-3)


@pytest.mark.parametrize("negatives", ["all", 32])
@pytest.mark.parametrize("name", INTERACTIONS)
def test_training_learns_cluster_structure(name, negatives):
    _, curve = train_model(
        make_clustered_training_set(cluster_offset=0),
        TrainSettings(model=name, dimension=16, epochs=12, negatives=negatives),
    )
    # A random ranking has an MRR of about 0.02, and the true clusters give about 0.15.
    assert max(point["tuning_mrr"] for point in curve) > 0.06


@pytest.mark.parametrize("name", ["complex", "rotate"])
def test_manual_gradient_matches_autograd(name):
    rng = np.random.default_rng(0)
    examples = TrainingExamples(make_random_triples(20, 2, 80), 20, 8, None)
    batch = examples.sample_batch(np.arange(8), rng)
    queries, candidates = (
        torch.tensor(rng.normal(size=(n, 6)), dtype=torch.float32) for n in (8, 20)
    )
    gradients = Trainer(INTERACTIONS[name], {}, 0)._compute_gradients(queries, candidates, batch)
    queries.requires_grad_()
    candidates.requires_grad_()
    logits = queries @ candidates.T if name == "complex" else -torch.cdist(queries, candidates)
    label_log_probs = logits.log_softmax(1)[batch.label_rows, batch.label_indices]
    loss = -label_log_probs @ torch.tensor(batch.label_weights)
    for actual, expected in zip(
        gradients, torch.autograd.grad(loss, (queries, candidates)), strict=True
    ):
        assert torch.allclose(actual, expected, atol=1e-5)


def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    triple_set = make_clustered_training_set()
    settings = TrainSettings(dimension=8, epochs=4, regularization=0.05)
    uninterrupted, _ = train_model(triple_set, settings)
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    train_step = Trainer.train_step
    learning_rates = []

    def interrupt_train_step(self, batch, learning_rate):
        learning_rates.append(learning_rate)
        if len(learning_rates) == 70:
            raise KeyboardInterrupt
        train_step(self, batch, learning_rate)

    monkeypatch.setattr(Trainer, "train_step", interrupt_train_step)
    with pytest.raises(KeyboardInterrupt):
        train_model(triple_set, settings, checkpoint=tmp_path / "checkpoint")
    resumed, _ = train_model(triple_set, settings, checkpoint=tmp_path / "checkpoint")
    assert np.array_equal(resumed.entity_embeddings, uninterrupted.entity_embeddings)
    assert len(learning_rates) < 70 + 4 * 25


def test_warm_start_preserves_parent_mrr():
    parent_triple_set = make_clustered_training_set()
    parent, _ = train_model(parent_triple_set, TrainSettings(dimension=16, epochs=12))
    extended_triples = np.vstack(
        [parent_triple_set.get_triples(Role.TRAINING), [[300, 3, 1], [2, 3, 300]]]
    )
    triple_set = TripleSet.from_roles(
        {
            Role.TRAINING: extended_triples,
            Role.VALIDATION: parent_triple_set.get_triples(Role.VALIDATION),
        },
        301,
        4,
    )
    model, curve = train_model(
        triple_set, TrainSettings(dimension=16, epochs=12), ParentModel(parent, parent_triple_set)
    )
    assert len(curve) == 2
    assert model.entity_embeddings.shape == (301, 32)
    assert model.relation_embeddings.shape == (8, 32)
    assert (
        make_mrr_evaluator(triple_set)(model) > make_mrr_evaluator(parent_triple_set)(parent) - 0.02
    )


def test_filtered_mrr_matches_reference_loop():
    rng = np.random.default_rng(0)
    triples = make_random_triples(15, 2, 90)
    model = EmbeddingModel(
        "distmult", {}, *(rng.integers(-1, 2, (n, 3)).astype("f4") for n in (15, 4))
    )
    queries = Queries.from_triples(triples)
    ranks = []
    known_answers = set(
        zip(queries.anchor_ids, queries.relation_ids, queries.answer_ids, strict=True)
    )
    for anchor, relation, answer in known_answers:
        row = model.compute_scores([anchor], [relation])[0]
        ranks.append(
            1
            + sum(
                row[e] >= row[answer]
                for e in range(15)
                if (anchor, relation, e) not in known_answers
            )
        )
    assert compute_filtered_mrr(model, queries, AnswerIndex(triples), 15) == pytest.approx(
        np.mean(1 / np.array(ranks))
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_and_unknown_model_raise_errors():
    with pytest.raises(KgcoverError, match="NaN"):
        train_model(make_clustered_training_set(), TrainSettings(learning_rate=1e30, epochs=2))
    with pytest.raises(InputError, match="Did you mean 'rotate'"):
        train_model(make_clustered_training_set(), TrainSettings(model="rotat"))


def test_peak_memory_is_bounded_by_block_size():
    rng = np.random.default_rng(0)
    ids = np.arange(100_000)
    triple_set = TripleSet.from_roles(
        {Role.TRAINING: np.column_stack([ids, ids * 0, ids[::-1]])}, len(ids), 1
    )
    model = EmbeddingModel(
        "rotate", {}, rng.standard_normal((len(ids), 8), "f4"), np.ones((2, 4), "f4")
    )
    scorer = Scorer(model, triple_set, None)
    tracemalloc.start()
    (scores,) = compute_calibration_scores(
        scorer, Queries.from_triples(triple_set.triples[:1000]), [ScoreSettings(name="softmax")]
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(scores) == 2000
    assert peak_bytes < 2000 * len(ids) * 4 / 3
