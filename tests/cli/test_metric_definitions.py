"""Each command prints a definition of every metric in its tables."""

import re
from itertools import pairwise

from graphs import make_synthetic_graph, make_unseen_triples

import kgcover
from kgcover.benchmarks import pykeen_timing

# Columns that hold identifiers, text, durations or plain counts. Any other column is a metric.
NON_METRIC_COLUMNS = {
    *("head", "predicate", "tail", "entity", "name", "note", "explanation", "in set"),
    *("release", "created", "action", "reason", "batch", "file"),
    *("case", "seed", "queries", "method", "model", "trainer", "policy"),
    *("seconds", "cpu seconds", "recalibrations", "retrainings"),
}
FAST_OPTIONS = ("-S", "train.epochs=1", "-S", "train.dimension=8", "-S", "score.name=softmax")


def assert_metrics_are_defined(output, non_metric_columns=()):
    headers = [line for line, next_line in pairwise(output.splitlines()) if "───" in next_line]
    columns = {column for header in headers for column in re.split(r" {2,}", header.strip())}
    metrics = columns - NON_METRIC_COLUMNS - set(non_metric_columns)
    definition_keys = re.findall(r"(?m)^  (\w[\w ,-]*): \w.*$", output)
    defined_terms = {term for key in definition_keys for term in key.split(", ")}
    assert metrics, output
    assert metrics <= defined_terms, output


def test_workspace_commands_define_their_metrics(run_cli, released_workspace):
    def check_command(*arguments):
        assert_metrics_are_defined(run_cli(*arguments, "-w", released_workspace))

    head, predicate, tail = make_unseen_triples()[0]
    check_command("ask", "--head", head, "--predicate", predicate)
    check_command("ask", "--head", head, "--predicate", predicate, "--tail", tail)
    check_command("propose", "--top", 3)
    check_command("status")
    check_command("releases")
    assert "  set size: " in run_cli("compare", 1, "-w", released_workspace)

    kgcover.add(released_workspace, make_synthetic_graph().drift_triples)
    check_command("recalibrate", "--dry-run")
    kgcover.recalibrate(released_workspace)
    check_command("misses")
    check_command("compare", 1, 2)


def test_benchmark_defines_its_metrics(run_cli, tmp_path):
    options = ("--output", tmp_path, *FAST_OPTIONS)
    output = run_cli("benchmark", "UMLS", "--halvings", 1, "--scores", "aps", *options)
    # This "score" column names the nonconformity score.
    assert_metrics_are_defined(output, non_metric_columns=["score"])
    assert "Filtered test MRR: " in output
    assert "  MRR: mean reciprocal rank" in output
    assert_metrics_are_defined(
        run_cli("benchmark", "UMLS", "--promise", "--cases", "control", "--seeds", 1, *options)
    )


def test_replay_defines_its_metrics(run_cli, write_file, tmp_path):
    graph = make_synthetic_graph()
    rows = [(*triple, "2024-01-01") for triple in graph.initial_triples]
    rows += [(*triple, "2024-01-08") for triple in graph.stable_triples]
    options = ("--start", "2024-01-02", "--policies", "frozen", "--output", tmp_path)
    assert_metrics_are_defined(run_cli("replay", write_file(rows), *options, *FAST_OPTIONS))


def test_speed_defines_its_metrics(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(pykeen_timing, "MODELS", pykeen_timing.MODELS[:1])
    monkeypatch.setattr(pykeen_timing, "PYKEEN_TIME_FACTOR", 0)
    monkeypatch.setattr(pykeen_timing, "MIN_TIMING_SECONDS", 0)
    options = ("--parts", "scoring,training", "--mrr", 0, "--output", tmp_path)
    assert_metrics_are_defined(run_cli("speed", "UMLS", *options))
