"""The server, on loopback, through HTTP and in a real browser."""

import asyncio
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from graphs import INJECTION_LABELS, make_synthetic_graph, make_unseen_triples
from playwright.sync_api import expect

import kgcover
from kgcover.controller.loading import ReleaseDirectory
from kgcover.data.review_decisions import read_decisions
from kgcover.server.access_control import SecurityMiddleware
from kgcover.server.app import make_app
from kgcover.server.release_watcher import ReleaseWatcher
from kgcover.workspace.scaffold import update_settings

QUERY = {"head": "e1", "predicate": "treats"}
TOKEN = "a-token-of-some-length"
MARKUP = "<img src=x onerror=alert(1)>"
# The dependencies that are not in requirements-serve.txt.
FULL_INSTALL_LIBRARIES = (
    "torch pykeen prefect dvc great_expectations evidently pandas sklearn pyarrow distributed "
    "plotly jinja2 psutil httpx pyoxigraph cloudpickle sentence_transformers"
)


@contextmanager
def run_server(root, token=None):
    app = make_app(ReleaseWatcher(ReleaseDirectory(root)), token)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        thread = threading.Thread(target=server.run, args=([server_socket],))
        thread.start()
        url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_routes_return_the_same_json_as_the_commands(released_workspace, run_cli):
    head, predicate, tail = make_unseen_triples()[0]
    with run_server(released_workspace.root) as client:
        for query in (QUERY | {"top": 3}, {"head": head, "predicate": predicate, "tail": tail}):
            options = [part for key, value in query.items() for part in (f"--{key}", value)]
            assert client.get("/api/ask", params=query).json() == run_cli(
                "ask", *options, "--json", "-w", released_workspace
            )
        queries = [QUERY, {"tail": "nobody", "predicate": "treats"}, query]
        expected = kgcover.load(released_workspace).ask_many(queries)
        assert client.post("/api/ask", json={"queries": queries}).json() == expected
        assert client.get("/api/propose?top=3").json() == kgcover.propose(released_workspace, 3)
        assert client.get("/api/status").json() == kgcover.status(released_workspace)
        labels = [match["entity"] for match in client.get("/api/entities?q=E29&top=20").json()]
        assert (labels[0], len(labels)) == ("e29", 11)
        assert client.get("/api/entities?q=e2999").json()[0]["entity"] == "e299"
        assert "/api/review" in client.get("/openapi.json").json()["paths"]
        assert re.search(
            r'kgcover_requests_total\{route="/api/ask",status="200"\} 3',
            client.get("/metrics").text,
        )


def test_invalid_requests_get_an_error_status_and_change_nothing(released_workspace):
    decision = {"head": "e1", "predicate": "treats", "tail": "e2", "verdict": "accepted"}
    with run_server(released_workspace.root) as client:

        def get_status_code(method, path, **options):
            response = client.request(method, path, **options)
            assert response.is_success or response.json()["error"]
            return response.status_code

        assert get_status_code("GET", "/api/ask", params=QUERY | {"head": "nobody"}) == 422
        assert get_status_code("GET", "/api/ask", params={"predicate": "treats"}) == 422
        assert get_status_code("GET", "/api/ask", params=QUERY | {"tpo": 3}) == 422
        assert get_status_code("POST", "/api/ask", json={"queries": [QUERY] * 1001}) == 422
        assert get_status_code("POST", "/api/ask", content=b" " * 2**21) == 413
        assert get_status_code("POST", "/api/ask", content=iter([b" " * 2**19] * 3)) == 413
        unknown_label_body = {"verdicts": [decision | {"tail": "E2"}]}
        assert get_status_code("POST", "/api/review", json=unknown_label_body) == 422
        review_body = {"verdicts": [decision]}
        for headers in ({"Host": "example.org"}, {"Origin": "http://example.org"}):
            assert get_status_code("GET", "/", headers=headers) == 403
            assert get_status_code("POST", "/api/review", json=review_body, headers=headers) == 403
        with pytest.MonkeyPatch.context() as patch, released_workspace.acquire_lock():
            patch.setattr("kgcover.server.api.LOCK_TIMEOUT_SECONDS", 0)
            assert get_status_code("POST", "/api/review", json=review_body) == 409
        assert released_workspace.batches.get_last_batch() == 1


def test_partial_body_is_dropped_if_the_client_disconnects():
    messages = iter(
        [{"type": "http.request", "body": b"{}", "more_body": True}, {"type": "http.disconnect"}]
    )

    async def receive():
        return next(messages)

    async def fail_if_called(*_):
        pytest.fail("The request was handled.")

    scope = {"type": "http", "path": "/api/review", "headers": [(b"host", b"127.0.0.1")]}
    middleware = SecurityMiddleware(fail_if_called, token=None)
    asyncio.run(middleware(scope, receive, fail_if_called))


def test_non_loopback_host_requires_a_token(released_workspace, run_cli, monkeypatch):
    assert "needs a token" in run_cli("serve", released_workspace, "--host", "0.0.0.0", status=2)
    monkeypatch.setenv("KGCOVER_TOKEN", "hunter2")
    assert "hunter2" not in run_cli("serve", released_workspace, status=2)
    with run_server(released_workspace.root, TOKEN) as client:
        for path in ("/api/predicates", "/metrics", "/report/", "/openapi.json"):
            assert (
                client.get(path, headers={"Authorization": f"Bearer {TOKEN}x"}).status_code == 401
            )
        assert client.get("/api/ready").is_success
        bearer = {"Authorization": f"Bearer {TOKEN}", "Host": "graph.example.org"}
        assert client.get("/api/predicates", headers=bearer).is_success
        cross_origin_headers = bearer | {"Origin": "https://example.org"}
        assert client.get("/api/predicates", headers=cross_origin_headers).status_code == 403


def test_hot_reload_under_load_switches_only_to_an_intact_release(released_workspace):
    first = released_workspace.releases.get_live()
    stop_event = threading.Event()
    with run_server(released_workspace.root) as client, ThreadPoolExecutor(3) as pool:

        def query_until_stopped(head):
            observed = set()
            while not stop_event.wait(0.02):
                response = client.get("/api/ask", params=QUERY | {"head": head}).json()
                observed.add((response["head"] == head, response["release"]))
            return observed

        futures = [pool.submit(query_until_stopped, f"e{n}") for n in range(3)]
        try:
            update_settings(released_workspace, {"calibrate.target": 0.8})
            second = kgcover.run(released_workspace)["release"]
            wait_until(lambda: client.get("/api/ready").json()["release"] == second)
            (first.directory / "model.safetensors").write_bytes(b"corrupt")
            store = released_workspace.releases
            store.write_live_pointer(
                store.read_live_pointer().model_copy(update={"live": first.name})
            )
            wait_until(lambda: client.get("/api/ready").json()["stale"])
            assert client.get("/api/ask", params=QUERY).json()["release"] == second
            assert "kgcover_stale 1" in client.get("/metrics").text
        finally:
            stop_event.set()
        assert all(future.result() == {(True, first.name), (True, second)} for future in futures)


@pytest.mark.parametrize("serves_workspace", [False, True], ids=["release", "workspace"])
def test_server_runs_on_the_minimal_installation(released_workspace, tmp_path, serves_workspace):
    release_directory = shutil.copytree(
        released_workspace.releases.get_live().directory, tmp_path / "copy"
    )
    if serves_workspace:
        kgcover.add(released_workspace, make_synthetic_graph().stable_triples)
        kgcover.monitor(released_workspace)
        (released_workspace.root / "ledger/verdict.json").unlink()
    import_blocker = (
        f"import sys; sys.modules.update(dict.fromkeys({FULL_INSTALL_LIBRARIES.split()}))"
    )
    program = f"{import_blocker}; from kgcover.cli.main import main; main()"
    root = released_workspace.root if serves_workspace else release_directory
    command = [sys.executable, "-c", program, "serve", root, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                name = released_workspace.releases.get_live().name
                assert client.get("api/ask", params=QUERY).json()["release"] == name
                assert client.get("api/ask", params=QUERY | {"tail": "e2"}).json()["finding"]
                assert client.get("api/status").json()["release"] == name
                assert client.get("api/propose").json()
                assert not client.get("api/ready").json()["can_review"]
        finally:
            process.terminate()


def test_pages_work_by_keyboard_and_escape_markup_in_labels(released_workspace, page):
    names = [(f"e{n}", f"{MARKUP} {n}") for n in range(300)]
    kgcover.add_names(
        released_workspace, [*names, *zip(("treats", "causes"), INJECTION_LABELS, strict=False)]
    )
    kgcover.run(released_workspace)
    page_errors = []
    keyboard = page.keyboard
    page.on("pageerror", lambda error: page_errors.append(error))
    with run_server(released_workspace.root, TOKEN) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#token")).to_be_focused()
        keyboard.type(f"{TOKEN}\n")
        expect(page.locator("#head")).to_be_focused()
        keyboard.type("(1)> 17")
        expect(page.locator("[role=option]")).to_have_count(8)
        expect(page.locator("[role=option]").last).to_contain_text(f"{MARKUP} 17")
        for key in ("ArrowDown", "Enter", "Enter"):
            keyboard.press(key)
        expect(page.locator("#reply")).to_contain_text("calibrated for this predicate")
        expect(page.locator("#reply tbody tr").first).to_contain_text(MARKUP)
        expect(page.locator("#predicate")).to_contain_text(INJECTION_LABELS[0])
        page.fill("#tail", "e3")
        keyboard.press("Enter")
        expect(page.locator("#reply")).to_contain_text("p-value")

        page.click("text=Review")
        expect(page.locator("#queue > li").first).to_be_focused(timeout=30_000)
        keyboard.type("arjau")
        expect(page.locator("#saved")).to_contain_text("Saved", timeout=30_000)
        assert read_decisions(released_workspace.batches.directory)["verdict"].to_list() == [
            "accepted",
            "rejected",
            "undone",
        ]
        assert page.locator("main img, main script").count() == 0

        page.click("text=Report")
        expect(page.locator("h1")).to_contain_text("Coverage of")
        expect(page.locator(".plot svg").first).to_be_visible()
    assert page_errors == []
