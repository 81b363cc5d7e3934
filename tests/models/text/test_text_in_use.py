"""Text features in a workspace, evaluated on held-out triples through the public API."""

import os
import random
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from graphs import make_text_graph

import kgcover
from kgcover.models.text import sentence_encoder
from kgcover.workspace.scaffold import update_settings

TRIPLES, NODES = make_text_graph()
HELD_OUT_TRIPLES = random.Random(0).sample(
    [triple for triple in TRIPLES if triple[1] != "maker"], 300
)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUICK_SETTINGS = {"train.epochs": 6, "train.dimension": 16}
SCORE_FILES = ("combiner.safetensors", "thresholds.safetensors")


def measure_coverage_and_size(workspace):
    """Return the coverage and the mean set size of the tail queries of HELD_OUT_TRIPLES."""
    responses = kgcover.load(workspace).ask_many(
        [(head, p, "?") for head, p, _ in HELD_OUT_TRIPLES]
    )
    answer_sets = [{answer["entity"] for answer in response["answers"]} for response in responses]
    covered = [
        triple[2] in answer_set
        for triple, answer_set in zip(HELD_OUT_TRIPLES, answer_sets, strict=True)
    ]
    return np.mean(covered), np.mean([len(answer_set) for answer_set in answer_sets])


def get_score_checksums(workspace):
    return [workspace.releases.get_live().checksums[file_name] for file_name in SCORE_FILES]


@pytest.fixture
def plain_root(build_once):
    def build_workspace(root):
        workspace = kgcover.init(root, versioned=False)
        update_settings(workspace, QUICK_SETTINGS)
        held_out = set(HELD_OUT_TRIPLES)
        kgcover.add(workspace, [triple for triple in TRIPLES if triple not in held_out])
        kgcover.run(workspace)

    return build_once("text_graph", build_workspace)


@pytest.fixture
def plain_workspace(plain_root, tmp_path):
    return kgcover.Workspace(shutil.copytree(plain_root, tmp_path / "plain_workspace"))


@pytest.fixture
def text_workspace(build_once, plain_root, tmp_path):
    def build_workspace(root):
        kgcover.add_names(shutil.copytree(plain_root, root), NODES)
        assert kgcover.run(root)["action"] == "recalibrated"

    return kgcover.Workspace(
        shutil.copytree(
            build_once("text_graph_with_names", build_workspace), tmp_path / "text_workspace"
        )
    )


def test_text_reduces_set_size_and_none_disables_it(plain_workspace, text_workspace):
    _, baseline_size = measure_coverage_and_size(plain_workspace)
    coverage, mean_size = measure_coverage_and_size(text_workspace)
    assert coverage > 0.85
    assert mean_size < baseline_size / 10
    update_settings(text_workspace, {"score.text": "None"})
    assert kgcover.run(text_workspace)["action"] == "held"
    kgcover.promote(text_workspace)
    assert get_score_checksums(text_workspace) == get_score_checksums(plain_workspace)


def test_shuffled_texts_leave_score_files_unchanged(plain_workspace):
    original_checksums = get_score_checksums(plain_workspace)
    ids = random.Random(0).sample([node["id"] for node in NODES], 1000)
    kgcover.add_names(
        plain_workspace,
        [node | {"id": entity_id} for node, entity_id in zip(NODES, ids, strict=True)],
    )
    kgcover.run(plain_workspace)
    assert get_score_checksums(plain_workspace) == original_checksums


def test_redundant_texts_leave_score_files_unchanged(released_workspace):
    """In the constructed graph, the answers depend only on an entity's cluster."""
    update_settings(released_workspace, {"train.epochs": 30})
    kgcover.run(released_workspace)
    original_checksums = get_score_checksums(released_workspace)
    kgcover.add_names(
        released_workspace, [(f"e{n}", f"{['even', 'odd'][n % 2]} {n}") for n in range(300)]
    )
    kgcover.run(released_workspace)
    assert get_score_checksums(released_workspace) == original_checksums


def test_partial_multilingual_and_very_long_texts_reduce_set_size(plain_workspace):
    _, baseline_size = measure_coverage_and_size(plain_workspace)
    cyrillic = str.maketrans("bdfgklmnpqrtvz", "бдфгклмнпяртвз")
    nodes = [
        node | {"description": node["description"].translate(cyrillic if n % 3 == 1 else {})}
        for n, node in enumerate(NODES)
        if n < 100 or n % 3
    ]
    nodes[-1] = nodes[-1] | {"description": "长 " * 200_000}
    kgcover.add_names(plain_workspace, nodes)
    kgcover.run(plain_workspace)
    coverage, mean_size = measure_coverage_and_size(plain_workspace)
    assert coverage > 0.85
    assert mean_size < 0.8 * baseline_size


def test_new_entity_is_answered_and_explained_by_its_text(text_workspace, run_cli):
    original_checksums = get_score_checksums(text_workspace)[0]
    category = NODES[7]["name"]
    kgcover.add(text_workspace, [("new", "maker", "x1")])
    kgcover.add_names(text_workspace, [{"id": "new", "description": f"A {category} in pink"}])
    assert kgcover.run(text_workspace)["action"] == "refreshed"
    assert get_score_checksums(text_workspace)[0] == original_checksums
    arguments = ("ask", "--head", "new", "--explain", "--json", "-w", text_workspace, "--predicate")
    top_answer = run_cli(*arguments, "kind")["answers"][0]
    assert top_answer["entity"] == "k7"
    assert f"both texts contain {category!r}" in top_answer["evidence"][1]
    responses = kgcover.load(text_workspace).ask_many(
        [("new", "kind", f"k{n}") for n in range(8, 28)], True
    )
    assert sum("supported by text" in str(response["evidence"]) for response in responses) < 10


def test_changed_text_triggers_recalibration(text_workspace):
    original_checksums = get_score_checksums(text_workspace)
    kgcover.add_names(text_workspace, [{"id": "i1", "description": "Something else"}])
    assert kgcover.run(text_workspace)["action"] == "recalibrated"
    assert get_score_checksums(text_workspace)[1] != original_checksums[1]


def test_degraded_texts_hold_candidate_until_restored(text_workspace):
    original_checksums = get_score_checksums(text_workspace)
    kgcover.add_names(text_workspace, [node | {"description": "To do"} for node in NODES[100:]])
    assert kgcover.run(text_workspace)["action"] == "held"
    kgcover.add_names(text_workspace, NODES)
    assert kgcover.run(text_workspace)["action"] == "refreshed"
    assert get_score_checksums(text_workspace) == original_checksums
    assert kgcover.status(text_workspace)["held"] is None


def test_missing_encoder_leaves_live_release_unchanged(text_workspace, run_cli):
    live_release = text_workspace.releases.get_live()
    update_settings(text_workspace, {"score.text": "./lost"})
    assert "lost does not exist" in run_cli("run", "-w", text_workspace, status=2)
    assert text_workspace.releases.get_live() == live_release
    assert measure_coverage_and_size(text_workspace)[0] > 0.85


@pytest.fixture
def encoder(build_once):
    """The directory of ENCODER, downloaded by a subprocess without the network guard."""

    def download_encoder(directory):
        command = [sys.executable, "-m", "huggingface_hub.cli.hf", "download", ENCODER]
        options = [
            "--include",
            "*.json",
            "--include",
            "model.safetensors",
            "--local-dir",
            directory,
        ]
        environment = os.environ | {"PYTHONPATH": ""}
        if subprocess.run([*command, *options], env=environment, capture_output=True).returncode:
            pytest.skip("needs Hugging Face")

    return build_once("encoder", download_encoder)


def test_encoder_encodes_each_text_once_and_is_not_needed_for_inference(
    plain_workspace, encoder, monkeypatch
):
    import huggingface_hub

    sentences = []
    encode_sentences = sentence_encoder._encode_sentences

    def record_sentences(model, batch):
        sentences.extend(batch)
        return encode_sentences(model, batch)

    monkeypatch.setattr(sentence_encoder, "_encode_sentences", record_sentences)
    _, baseline_size = measure_coverage_and_size(plain_workspace)
    (plain_workspace.root / "encoder").symlink_to(encoder)
    update_settings(plain_workspace, {"score.text": "./encoder"})
    kgcover.add_names(plain_workspace, NODES)
    kgcover.run(plain_workspace)
    assert len(sentences) == len(NODES) + 1

    texts = pl.read_parquet(plain_workspace.candidate_directory / "training_texts.parquet")
    extended_texts = pl.concat(
        [texts.drop("vector"), pl.DataFrame({"title": "owl", "description": ""})]
    )
    sentences.clear()
    reencoded = sentence_encoder.encode_texts(
        extended_texts, "./encoder", plain_workspace.root, plain_workspace.encoded_texts_directory
    )
    assert sentences[sentence_encoder.PROBE_COUNT :] == ["owl"]
    assert reencoded[:-1].equals(texts)

    (plain_workspace.root / "encoder").unlink()
    coverage, mean_size = measure_coverage_and_size(plain_workspace)
    assert coverage > 0.85
    assert mean_size < baseline_size / 4

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(kgcover.KgcoverError, match="With no network, run `hf download"):
        sentence_encoder.encode_texts(
            extended_texts,
            "nobody/nothing",
            plain_workspace.root,
            plain_workspace.encoded_texts_directory,
        )
