"""Tokenization and text features, compared with dense reference implementations."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from graphs import make_random_triples

from kgcover.data.queries import LATEST_TIME, Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models.text import training as text_training
from kgcover.models.text.model import TextModelInputs, predict_text_only_embeddings
from kgcover.models.text.terms import TermMatrices, tokenize_texts
from kgcover.models.text.training import is_text_relevant
from kgcover.scoring.features import text_features
from kgcover.scoring.features.adjacency import Adjacency
from kgcover.scoring.features.extraction import gather_features
from kgcover.scoring.features.text_features import TextFeatureExtractor

rng = np.random.default_rng(0)
WORDS = ["".join(rng.choice(list("abcdefg"), 5)) for _ in range(30)]
TEXTS = pl.DataFrame(
    [(" ".join(rng.choice(WORDS, 2)), " ".join(rng.choice(WORDS, 5))) for _ in range(49)]
    + [("", "")],
    ["title", "description"],
    orient="row",
)
TRIPLES = make_random_triples(40, 3, 250)
TRAINING = TripleSet.from_roles({Role.TRAINING: TRIPLES[:150]}, 40, 3)


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_training, "is_text_relevant", lambda *_: True)
        return text_training.train_text_model(TEXTS[:40], TRAINING)


def compute_text_features(index, triple_set, query):
    adjacency = Adjacency.from_triples(triple_set)
    anchor, relation, query_time = query
    visible_ids = adjacency.neighbor_ids[adjacency.times <= query_time]
    degrees = np.bincount(visible_ids, minlength=triple_set.entity_count).astype("f4")
    extractor = TextFeatureExtractor(index, np.ones(triple_set.entity_count, bool))
    out = np.empty((text_features.TEXT_FEATURE_COUNT, triple_set.entity_count), np.float32)
    logits = extractor.compute_logits(Queries(*np.array([[anchor], [relation], [0], [query_time]])))
    term_sums = np.zeros(extractor.term_index.key_count, np.float32)
    text_features.write_text_features(
        extractor.term_index, adjacency, query, logits[0], degrees, term_sums, out
    )
    gather_features(
        out,
        text_features.TEXT_FEATURE_SCALES,
        np.arange(triple_set.entity_count, dtype=np.uint32),
        out,
    )
    return out


def test_text_features_match_dense_reference(model):
    terms = model.frequencies.apply_idf(TermMatrices.from_texts(TEXTS[:40]))
    title, description, ngrams, full_text = (m.toarray() for m in (*terms[1:], terms.full_text))
    edges = Queries.from_triples(TRIPLES[:150])
    adjacency = np.zeros((6, 40, 40))
    adjacency[edges.relation_ids, edges.anchor_ids, edges.answer_ids] = 1
    anchor = int(edges.anchor_ids[3])
    relation = int(edges.relation_ids[3])
    features = compute_text_features(
        model.build_index(TEXTS[:40], TRAINING), TRAINING, (anchor, relation, LATEST_TIME)
    )

    def compute_centroid_cosines(weights):
        return full_text @ (weights @ full_text) / np.linalg.norm(weights @ full_text)

    similarities = (full_text @ full_text[anchor] * (np.arange(40) != anchor)) ** 3
    similarities /= similarities.sum() + 1e-3
    expected = {
        text_features.WORD_COSINE: 100 * full_text @ full_text[anchor],
        text_features.NGRAM_COSINE: 100 * ngrams @ ngrams[anchor],
        text_features.MENTIONED_BY_ANCHOR: 100 * title @ description[anchor],
        text_features.MENTIONS_ANCHOR: 100 * description @ title[anchor],
        text_features.NEIGHBOR_WORD_COSINE: 100
        * compute_centroid_cosines(adjacency.sum(0)[anchor]),
        text_features.ANSWER_WORD_COSINE: 100
        * compute_centroid_cosines(adjacency[relation, anchor]),
        text_features.SIMILAR_ANSWER_MASS: 1e4 * similarities @ adjacency[relation],
        text_features.SIMILAR_NEIGHBOR_MASS: 1e4
        * similarities
        / adjacency.sum((0, 2))
        @ adjacency.sum(0),
    }
    for row, values in expected.items():
        assert values.any()
        assert np.allclose(features[row], np.log2(1 + values) / 8, atol=0.012), row
    log_probs = text_features.TEXT_MODEL_SCALE * (features[text_features.TEXT_MODEL_LOG_PROB] - 1)
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-3)


def test_later_triples_and_entity_texts_do_not_change_features(model):
    later_triples = np.vstack([TRIPLES[150:], [[entity, 0, 3] for entity in range(40, 50)]])
    history = TripleSet.from_roles(
        {Role.TRAINING: TRIPLES[:150], Role.UNASSIGNED: later_triples}, 50, 3
    )
    history = replace(history, time=history.is_masked.astype(np.int32), is_masked=history.time < 0)
    earlier = compute_text_features(model.build_index(TEXTS[:40], TRAINING), TRAINING, (3, 1, 0))
    index = model.build_index(TEXTS, TRAINING)
    assert np.allclose(compute_text_features(index, history, (3, 1, 0))[:, :40], earlier, atol=1e-3)
    current = compute_text_features(index, history, (3, 1, 1))
    assert not np.allclose(current[:, :40], earlier, atol=1e-3)
    assert current[text_features.LACKS_TEXT].tolist() == [0] * 49 + [1]


def test_text_only_embedding_of_trained_entity_is_leave_one_out():
    texts, embeddings = rng.standard_normal((2, 30, 40), "f4")
    embeddings[1:] -= embeddings[1:].mean(0)
    trained, cold_start = (
        predict_text_only_embeddings(texts, embeddings, np.arange(30) >= first_trained_id)
        for first_trained_id in (0, 1)
    )
    assert np.allclose(trained[0], cold_start[0], atol=0.2)
    assert abs(np.corrcoef(trained.ravel(), embeddings.ravel())[0, 1]) < 0.2


def test_unlinked_inputs_omit_edges_between_the_pair():
    triples = np.vstack([TRIPLES[:150], TRIPLES[:1, ::-1]])
    vectors = rng.standard_normal((40, 4), "f4")
    endpoints = triples[:1, ::2].T
    inputs = TextModelInputs(vectors, TripleSet.from_roles({Role.TRAINING: triples}, 40, 3))
    pair_ids, pair_edge_counts = inputs.count_pair_edges()
    unlinked = triples[~np.isin(triples[:, ::2], endpoints).all(1)]
    expected = TextModelInputs(
        vectors, TripleSet.from_roles({Role.TRAINING: unlinked}, 40, 3)
    ).build_inputs(endpoints[0])
    assert np.allclose(
        inputs.build_unlinked_inputs(*endpoints, pair_edge_counts[pair_ids[:1]].toarray()),
        expected,
        atol=1e-5,
    )


def test_relevance_test_detects_link_and_type_signal_but_not_noise():
    has_text = np.ones(400, bool)
    edges = Queries.from_triples(make_random_triples(400, 2, 600))
    noise = [rng.standard_normal((400, 8), "f4") for _ in range(100)]
    assert not any(is_text_relevant(vectors, has_text, edges, rng) for vectors in noise)
    typed_vectors = noise[0] + np.repeat([[1], [-1]], 200, 0)
    heads, tails = rng.integers(200, size=(2, 600))
    bipartite_edges = Queries.from_triples(np.column_stack([heads, 0 * heads, 200 + tails]))
    assert is_text_relevant(typed_vectors, has_text, bipartite_edges, rng)
    same_text_edges = Queries.from_triples(np.column_stack([heads, heads % 2, 200 + heads]))
    assert is_text_relevant(np.tile(noise[1][:200], (2, 1)), has_text, same_text_edges, rng)


def test_tokenizer_supports_any_script():
    texts = pl.Series(["Größere Vögel_2", "小鸟 sings", "Певчие ПТИЦЫ", "?!", "word " * 10**5])
    terms = (
        tokenize_texts(texts).group_by("entity", maintain_order=True).agg("term")["term"].to_list()
    )
    assert terms == [
        ["größer", "vögel", "2"],
        ["小", "鸟", "sing"],
        ["певчие", "птицы"],
        ["word"] * 64,
    ]
