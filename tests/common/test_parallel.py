import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from graphs import make_synthetic_graph
from services import start_dask_cluster

import kgcover
from kgcover.common.parallel import get_thread_count
from kgcover.data.queries import Queries
from kgcover.scoring.scorer import Scorer
from kgcover.workspace.scaffold import update_settings


def test_cluster_results_equal_local_results_even_if_a_worker_is_killed(
    released_workspace, empty_workspace
):
    triples = make_synthetic_graph().initial_triples
    queries = [(head, predicate, "?") for head, predicate, _ in triples[:1500]]
    local_predictor = kgcover.load(released_workspace)
    scorer = local_predictor.loaded_release.scorer
    all_queries = Queries.from_triples(scorer.triple_set.triples)
    with start_dask_cluster() as cluster:
        address = cluster.scheduler_address
        update_settings(empty_workspace, {"compute.cluster": address})
        kgcover.add(empty_workspace, triples)
        release_name = kgcover.run(empty_workspace)["release"]
        assert release_name == released_workspace.releases.get_live().name
        cluster_predictor = kgcover.load(empty_workspace, cluster=address)
        assert cluster_predictor.ask_many(queries) == local_predictor.ask_many(queries)

        cluster_logits = []
        for _, logits in scorer.map_query_blocks(Scorer.compute_logits, all_queries, "", address):
            if len(cluster_logits) == 2:
                os.kill(cluster.workers[0].pid, signal.SIGKILL)
            cluster_logits.append(logits)
    assert len(cluster_logits) > 20
    local_logits = [
        logits for _, logits in scorer.map_query_blocks(Scorer.compute_logits, all_queries, "")
    ]
    assert np.array_equal(np.vstack(cluster_logits), np.vstack(local_logits))


def test_inference_imports_no_training_or_orchestration_library(released_workspace):
    code = (
        "import sys, kgcover; kgcover.load('.').ask_many([('e1', 'treats', '?')] * 600); "
        "print(*sys.modules)"
    )
    imported_modules = subprocess.check_output(
        [sys.executable, "-c", code], cwd=released_workspace.root, text=True
    ).split()
    forbidden_modules = {"distributed", "dask", "prefect", "torch", "pykeen", "evidently", "dvc"}
    assert not forbidden_modules.intersection(imported_modules)


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), ("5,2", 5), ("", None), ("0", None), ("auto", None)]
)
def test_thread_count_is_omp_num_threads_or_else_the_core_count(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_count() == (expected or os.process_cpu_count())
