"""The reports, in a real browser."""

import re
from pathlib import Path

import pytest
from conftest import QUICK_TRAINING_SETTINGS
from graphs import INJECTION_LABELS, make_synthetic_graph, write_triples
from services import find_free_port, is_listening, run_in_background, wait_until

import kgcover
from kgcover.workspace.scaffold import update_settings

pytestmark = pytest.mark.xdist_group("browser")
MARKUP_FILE_NAME = "<b>x<b>{{ 1 }}.tsv"


def make_off_pattern_triples(head_count, tail_offset):
    return [
        (f"e{index}", predicate, f"e{(index + tail_offset) % 300}")
        for predicate in INJECTION_LABELS
        for index in range(head_count)
    ]


@pytest.fixture(scope="module")
def reports_directory(tmp_path_factory):
    """Reports where each predicate has markup in its label, is not exchangeable, and drifts."""
    workspace = kgcover.init(tmp_path_factory.mktemp("markup"), versioned=False)
    update_settings(workspace, QUICK_TRAINING_SETTINGS | {"calibrate.target": 0.8})
    initial_triples = make_synthetic_graph(tuple(INJECTION_LABELS)).initial_triples
    dated_triples = [
        (*triple, f"2024-01-{1 + index * 28 // len(initial_triples):02}")
        for index, triple in enumerate(initial_triples)
    ]
    dated_triples += [(*triple, "2024-02-01") for triple in make_off_pattern_triples(24, 7)]
    kgcover.add(workspace, dated_triples)
    kgcover.run(workspace)
    kgcover.add(
        workspace,
        write_triples(workspace.root / MARKUP_FILE_NAME, make_off_pattern_triples(50, 18)),
    )
    assert kgcover.monitor(workspace)["alarms"] == sorted(INJECTION_LABELS)
    kgcover.report(workspace)
    return workspace.reports_directory


def assert_labels_are_escaped(page):
    page.get_by_text("=1+1").first.wait_for()
    text = page.inner_text("body")
    assert [name for name in INJECTION_LABELS if name not in text] == []
    assert page.locator("b:text-is('x'), a[href='b']").count() == 0


def test_report_and_linked_pages_show_the_status_and_escape_labels(reports_directory, page):
    page.goto((reports_directory / "index.html").as_uri())
    assert "The coverage guarantee is violated" in page.inner_text(".verdict")
    assert page.locator(".plot .main-svg").count() >= 4
    assert_labels_are_escaped(page)
    page.fill("#filter", "<b>")
    page.click("#all summary")
    assert page.locator("#all summary").count() == 1
    page.get_by_text("Recently missed triples").wait_for()
    assert "kgcover misses --predicate='</script><b>x</b>'" in page.inner_text("#all")
    assert MARKUP_FILE_NAME in page.inner_text("#files")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 360")

    banner_text = page.inner_text(".verdict")
    page.click("text=Data Docs: exchangeability")
    assert_labels_are_escaped(page)
    assert page.inner_text(".verdict") == banner_text
    page.click("text=Back to the report")
    page.click("text=Data Docs: data integrity")
    page.get_by_text("No triple is duplicated").first.wait_for()
    assert page.inner_text(".verdict") == banner_text
    page.click("text=Back to the report")
    page.click("text=Evidently")
    assert page.inner_text(".verdict") == banner_text
    page.get_by_text(INJECTION_LABELS[0], exact=True).first.wait_for()
    page.get_by_role("tab", name="Tests").click()
    assert_labels_are_escaped(page)


def test_pages_and_timeline_are_consistent_after_recalibration(
    released_workspace, page, write_file
):
    kgcover.add_names(released_workspace, [("treats", "is a cure for", "")])
    kgcover.add(released_workspace, write_file(make_synthetic_graph().drift_triples, "trial.tsv"))
    kgcover.run(released_workspace)
    kgcover.add(released_workspace, make_synthetic_graph().post_drift_triples[:60])
    kgcover.monitor(released_workspace)
    kgcover.recalibrate(released_workspace)
    page.goto(Path(kgcover.report(released_workspace)["report"]).as_uri())
    headline = kgcover.status(released_workspace)["verdict"]["headline"]
    assert page.inner_text(".headline") == headline
    events = page.locator(".timeline li").all_inner_texts()[::-1]
    first_words = [event.split()[0] for event in events]
    assert first_words == ["Trained:", "Batch", "Alarm", "Recalibrated:", "Batch", "Recalibrated:"]
    assert page.locator(".tag.below_target").all_inner_texts() == ["below target"]
    assert page.locator(".tag.on_target").all_inner_texts() == ["on target"]
    assert "trial.tsv" in events[1]
    before, after = map(int, re.findall(r"coverage (\d+)%", events[3]))
    assert before < 20 < 75 < after
    assert "is a cure for (treats)" in page.inner_text("#all")
    page.click("text=Evidently")
    assert page.inner_text(".headline") == headline
    page.get_by_role("tab", name="Tests").click()
    page.get_by_text("Answer set size").wait_for()
    assert page.get_by_text("Too many were missed").count() == 0


def test_evidently_ui_plots_the_monitoring_checks(reports_directory, page):
    port = find_free_port()
    options = [
        "--workspace",
        reports_directory / "evidently",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with run_in_background("evidently", "ui", *options):
        wait_until(lambda: is_listening(port))
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_text("kgcover").first.click()
        page.get_by_text("Mean set size").first.wait_for()
        assert page.get_by_text("No data").count() == 0
