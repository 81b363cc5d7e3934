"""Webhook notifications: no error reveals the URL, and failures are deduplicated."""

import logging
import traceback

import pytest
from services import find_free_port

import kgcover
from kgcover.scheduling import webhook
from kgcover.scheduling.webhook import post_webhook
from kgcover.workspace.scaffold import update_settings
from kgcover.workspace.secrets import resolve_webhook_url


def test_failed_request_does_not_reveal_url(empty_workspace, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    update_settings(empty_workspace, {"schedule.webhook": "env:HOOK"})
    with pytest.raises(kgcover.InputError, match="that location is missing or empty"):
        resolve_webhook_url(empty_workspace)
    monkeypatch.setenv("HOOK", f"http://127.0.0.1:{find_free_port()}/secret-path")
    with pytest.raises(kgcover.KgcoverError, match="ConnectError") as exception_info:
        post_webhook(empty_workspace.root, "alarm", "text")
    assert (
        "secret-path" not in "".join(traceback.format_exception(exception_info.value)) + caplog.text
    )


@pytest.mark.parametrize(
    "text",
    [
        "schedule: {webhook: htp://127.0.0.1/secret-path}",
        "schedule:\n  webhook: http://127.0.0.1/secret-path: [",
        "schedule: http://127.0.0.1/secret-path",
    ],
)
def test_invalid_settings_do_not_reveal_url(empty_workspace, run_cli, text):
    empty_workspace.settings_path.write_text(text)
    assert "secret-path" not in run_cli("run", "-w", empty_workspace, status=2)


def test_repeated_failure_is_notified_once(empty_workspace, monkeypatch):
    update_settings(
        empty_workspace, {"schedule.webhook": f"http://127.0.0.1:{find_free_port()}/secret-path"}
    )
    posted_texts = []
    monkeypatch.setattr(
        webhook, "post_webhook", lambda root, event_type, text, **_: posted_texts.append(text)
    )
    for flow_name, message in (("ingest", "a"), ("ingest", "a"), ("monitor", "a"), ("ingest", "b")):
        webhook.notify_failure(empty_workspace.root, flow_name, message, "run")
    assert posted_texts == ["ingest failed: a", "monitor failed: a", "ingest failed: b"]
