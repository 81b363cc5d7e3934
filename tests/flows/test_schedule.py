import json
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import httpx
import psutil
import pytest
from graphs import (
    INJECTION_LABELS,
    make_synthetic_graph,
    make_unseen_triples,
    shuffle_tails,
    write_triples,
)
from services import (
    find_free_port,
    is_listening,
    run_command,
    run_in_background,
    start_dask_cluster,
    wait_until,
)

import kgcover
from kgcover.workspace.processes import build_subprocess_environment
from kgcover.workspace.scaffold import update_settings

FLOW_NAMES = {"ingest", "monitor", "recalibrate", "retrain", "refresh", "sweep"}
NO_SCHEDULES = {f"schedule.{name}": None for name in ("ingest", "monitor", "refresh", "retrain")}
TERMINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
SECRET = "webhook-secret-path"


class PrefectApi:
    """A client of the Prefect server at `port`. It reuses `http_client`, for speed."""

    def __init__(self, http_client, port):
        self.http_client = http_client
        self.url = f"http://127.0.0.1:{port}/api"

    def post(self, path, body=None):
        def try_request():
            # The server returns 503 while SQLite is locked. Prefect's own client retries too.
            response = self.http_client.post(f"{self.url}/{path}", json=body or {})
            return response.status_code != 503 and response

        response = wait_until(try_request).raise_for_status()
        return response.json() if response.content else None

    def get_deployments(self):
        # A flow is registered before its deployment, so the flows are read second.
        deployments = self.post("deployments/filter")
        flow_names = {flow["id"]: flow["name"] for flow in self.post("flows/filter")}
        return {flow_names[deployment["flow_id"]]: deployment for deployment in deployments}

    def start_run(self, flow_name, **parameters):
        path = f"deployments/{self.get_deployments()[flow_name]['id']}/create_flow_run"
        return self.post(path, {"parameters": parameters})["id"]

    def wait_for_runs(self, flow_name, run_count=1):
        """Wait until `run_count` runs of `flow_name` have ended, and return their state types."""

        def get_terminal_states():
            runs = self.post("flow_runs/filter", {"flows": {"name": {"any_": [flow_name]}}})
            states = [run["state_type"] for run in runs if run["state_type"] in TERMINAL_STATES]
            return states if len(states) >= run_count else None

        return wait_until(get_terminal_states)

    def list_started_runs(self, flow_name):
        body = {"flows": {"name": {"any_": [flow_name]}}, "sort": "START_TIME_ASC"}
        return [run for run in self.post("flow_runs/filter", body) if run["start_time"]]

    def read_logs(self):
        return "\n".join(log["message"] for log in self.post("logs/filter"))

    def list_events(self):
        return self.post("events/filter", {"filter": {"event": {"prefix": ["kgcover."]}}})["events"]

    def read_table(self, key):
        artifacts = self.post("artifacts/latest/filter", {"artifacts": {"key": {"any_": [key]}}})
        return json.loads(artifacts[0]["data"])


class ExternalServer(NamedTuple):
    process: subprocess.Popen
    api: PrefectApi


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def http_client():
    # No keep-alive, because the server may close an idle connection during a request.
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(timeout=60, trust_env=False, limits=limits) as client:
        yield client


@pytest.fixture
def webhook():
    payloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SECRET}", payloads
        server.shutdown()


def test_scheduler_ingests_monitors_and_recalibrates(
    versioned_workspace, webhook, page, http_client, run_cli
):
    port = find_free_port()
    inbox = versioned_workspace.root / "inbox"
    url, payloads = webhook
    update_settings(
        versioned_workspace,
        NO_SCHEDULES
        | {"schedule.port": port, "schedule.settle_seconds": 0, "schedule.webhook": url},
    )
    update_settings(versioned_workspace, {"history.commit": True})
    write_triples(inbox / "stable.tsv", make_synthetic_graph().stable_triples)
    write_triples(inbox / "noise.tsv", shuffle_tails(make_unseen_triples()[:80]))
    (inbox / "[a](b) {{ 1 }}.tsv").write_text(f"{INJECTION_LABELS[0]}\n")
    prefect = PrefectApi(http_client, port)
    # Nothing listens at the proxy, so a proxied request would fail.
    env = {
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "http_proxy": f"http://127.0.0.1:{find_free_port()}",
    }
    env |= {"no_proxy": "", "NO_PROXY": ""}
    with run_in_background(
        "kgcover", "schedule", cwd=versioned_workspace.root, env=env
    ) as schedule:
        wait_until(
            lambda: (
                is_listening(port)
                and len(prefect.post("automations/filter")) == 2
                and set(prefect.get_deployments()) == FLOW_NAMES
            )
        )
        assert all(automation["description"] for automation in prefect.post("automations/filter"))
        for headers in ({"Origin": "http://127.0.0.1:1"}, {"Host": "elsewhere.test"}):
            response = http_client.post(f"{prefect.url}/flows/filter", headers=headers)
            assert response.status_code == 403
        prefect.start_run("ingest")
        assert prefect.wait_for_runs("ingest") == prefect.wait_for_runs("monitor") == ["COMPLETED"]
        assert {row["file"]: row["status"] for row in prefect.read_table("inbox")} == {
            "stable.tsv": "added",
            "noise.tsv": "added",
            "[a](b) {{ 1 }}.tsv": "rejected",
        }
        assert (len(versioned_workspace.releases.list_releases()), prefect.list_events()) == (1, [])

        assert [
            (run["state_name"], run["name"])
            for flow_name in ("ingest", "monitor")
            for run in prefect.list_started_runs(flow_name)
        ] == [
            ("Rejected", "Rejected: [a](b) {{ 1 }}.tsv"),
            ("Held", "Held: check noise.tsv"),
        ]
        summary = payloads[1]["verdict"]
        report_url = f"http://127.0.0.1:{port}/report/"
        assert (summary, summary["blamed"]) == (
            kgcover.status(versioned_workspace)["verdict"],
            ["noise.tsv"],
        )
        wait_until(
            lambda: all(text in prefect.read_logs() for text in (*summary["details"], report_url))
        )
        page.goto(report_url)
        assert all(text in page.inner_text(".verdict") for text in summary["details"])
        program, *arguments = page.inner_text(".verdict code").split()
        assert program == "kgcover"
        run_cli(*arguments, "-w", versioned_workspace)

        write_triples(inbox / "drift.tsv", make_synthetic_graph().drift_triples)
        prefect.start_run("ingest")
        assert prefect.wait_for_runs("recalibrate") == ["COMPLETED"]
        assert (
            versioned_workspace.releases.get_live().manifest.reason == "Coverage fell for treats."
        )
        assert len(prefect.read_table("coverage")) == 8
        page.reload()
        assert page.inner_text(".headline").startswith("No alarm")
        assert (
            "New thresholds for" in prefect.list_started_runs("recalibrate")[0]["state"]["message"]
        )
        assert "Evaluate the new triples" in str(prefect.post("task_runs/filter"))

        (event,) = prefect.list_events()
        duplicate_event = {key: event[key] for key in ("event", "resource", "payload", "occurred")}
        prefect.post("events", [duplicate_event | {"id": "00000000-0000-4000-8000-000000000001"}])
        assert prefect.wait_for_runs("recalibrate", 2) == ["COMPLETED"] * 2
        assert len(versioned_workspace.releases.list_releases()) == 2

        prefect.start_run("recalibrate", predicates=["treets"])
        wait_until(lambda: len(payloads) == 4)
        assert [call["event"] for call in payloads] == ["rejected", "alarm", "alarm", "failure"]
        assert payloads[2]["alarms"] == ["treats"]

        initial_cutoffs = versioned_workspace.read_cutoffs()
        run_id = prefect.start_run("retrain")
        wait_until(lambda: versioned_workspace.read_cutoffs() != initial_cutoffs)
        prefect.post(f"flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
        assert prefect.wait_for_runs("retrain") == ["CANCELLED"]
        with versioned_workspace.acquire_lock():
            assert versioned_workspace.read_cutoffs() == initial_cutoffs
            assert kgcover.run(versioned_workspace, dry_run=True)["action"] == "none"

        descendants = psutil.Process(schedule.pid).children(recursive=True)
        schedule.terminate()
        assert schedule.wait(60) == 0
        wait_until(lambda: not any(map(is_alive, descendants)), 10)
    files = (path for path in versioned_workspace.root.rglob("*") if path.is_file())
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["webhook"]
    assert SECRET not in run_command(versioned_workspace.root, "git", "log", "--patch")
    assert ".secrets" not in run_command(versioned_workspace.root, "git", "status", "--short")


@pytest.fixture(scope="module")
def get_shared_server(http_client):
    """Return a function that starts a Prefect server, unless its last one is still running."""
    with ExitStack() as stack:
        server = None

        def get_server():
            nonlocal server
            if server is None or server.process.poll() is not None:
                port = find_free_port()
                options = ("--host", "127.0.0.1", "--port", port, "--no-ui")
                process = stack.enter_context(
                    run_in_background("prefect", "server", "start", *options)
                )
                wait_until(lambda: is_listening(port))
                server = ExternalServer(process, PrefectApi(http_client, port))
            return server

        yield get_server


@pytest.fixture
def external_server(get_shared_server):
    """A server that kgcover did not start: its process, its API and its clients' environment."""
    process, prefect = get_shared_server()
    return process, prefect, build_subprocess_environment() | {"PREFECT_API_URL": prefect.url}


@pytest.mark.slow
@pytest.mark.xdist_group("external_prefect_server")
def test_deployments_run_on_a_work_pool(released_workspace, external_server):
    _, prefect, env = external_server
    update_settings(released_workspace, NO_SCHEDULES | {"schedule.monitor": "7 0 1 1 *"})
    run_command(
        released_workspace.root,
        "prefect",
        "work-pool",
        "create",
        "kgcover",
        "--type",
        "process",
        env=env,
    )
    run_command(released_workspace.root, "prefect", "--no-prompt", "deploy", "--all", env=env)
    deployments = prefect.get_deployments()
    assert {name: entry["name"] for name, entry in deployments.items()} == dict.fromkeys(
        FLOW_NAMES, "kgcover"
    )
    assert deployments["monitor"]["schedules"][0]["schedule"]["cron"] == "7 0 1 1 *"
    assert not deployments["refresh"]["schedules"][0]["active"]
    triggers = [automation["trigger"] for automation in prefect.post("automations/filter")]
    assert sorted((t["expect"][0], t["match"]["prefect.resource.id"]) for t in triggers) == [
        ("kgcover.drift", "kgcover.kgcover"),
        ("kgcover.retrain", "kgcover.kgcover"),
    ]
    assert str(released_workspace.root) in str(deployments["ingest"]["pull_steps"])

    update_settings(released_workspace, {"train.learning_rate": 1e-6})
    env["PREFECT_WORKER_QUERY_SECONDS"] = "1"
    with run_in_background("prefect", "worker", "start", "--pool", "kgcover", env=env):
        prefect.start_run("refresh")
        assert prefect.wait_for_runs("refresh") == ["COMPLETED"]
        (held_run,) = prefect.list_started_runs("refresh")
        assert (held_run["state_name"], held_run["tags"]) == ("Held", ["needs-attention"])
        assert "MRR" in held_run["state"]["message"]
        update_settings(released_workspace, {"train.learning_rate": None})
        kgcover.add(released_workspace, make_synthetic_graph().drift_triples)
        prefect.start_run("recalibrate", predicates="treats, causes", dry_run=True)
        assert prefect.wait_for_runs("recalibrate") == ["COMPLETED"]
        assert {row["predicate"] for row in prefect.read_table("changes")} == {"treats"}
        assert len(released_workspace.releases.list_releases()) == 1
    fields = deployments["recalibrate"]["parameter_openapi_schema"]["properties"]
    assert all(field["description"] for field in fields.values())


@pytest.mark.slow
@pytest.mark.xdist_group("external_prefect_server")
def test_sweep_runs_on_dask_and_server_crash_loses_no_data(released_workspace, external_server):
    server, prefect, env = external_server
    with start_dask_cluster() as dask:
        update_settings(released_workspace, {"compute.cluster": dask.scheduler_address})
        run_command(
            released_workspace.root,
            "python",
            "-c",
            "from flows.sweeps import sweep; sweep({'train.model': ['complex', 'distmult']})",
            env=env,
        )
    assert {row["train.model"] for row in prefect.read_table("sweep")} == {"complex", "distmult"}
    update_settings(released_workspace, {"compute.cluster": None})

    kgcover.add(released_workspace, make_synthetic_graph().drift_triples)
    with run_in_background(
        "python",
        "-c",
        "from flows.jobs import recalibrate; recalibrate()",
        cwd=released_workspace.root,
        env=env,
    ) as flow:
        wait_until(released_workspace.ledger.list_files)
        server.kill()
        server.wait()
        # The flow's client retries for minutes. No data may be lost, whether it exits or is killed.
        with suppress(subprocess.TimeoutExpired):
            flow.wait(10)
        flow.kill()
    assert kgcover.load(released_workspace).ask(head="e1", predicate="treats")["answers"]
    kgcover.run(released_workspace)
    assert len(released_workspace.releases.list_releases()) == 2
    assert released_workspace.ledger.read_rows([]).height == 2 * len(
        make_synthetic_graph().drift_triples
    )
