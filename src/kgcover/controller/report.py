"""Write the reports directory, which is self-contained and can be copied or served."""

import shutil

from kgcover.common.files import write_text
from kgcover.common.records import Record, get_utc_timestamp
from kgcover.controller.drift_pages import CURRENT_DRIFT_PAGE, write_current_drift_page
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.controller.status import build_live_status
from kgcover.monitoring.summary import StatusSummary
from kgcover.registry.manifest import DataDocsDirectory
from kgcover.registry.store import Release
from kgcover.reporting.embedded_pages import insert_banner
from kgcover.reporting.pages import write_page
from kgcover.reporting.summary import build_report_data
from kgcover.workspace.paths import Workspace

REPORT_LINKS = {
    CURRENT_DRIFT_PAGE: "Evidently: the tests of coverage",
    f"{DataDocsDirectory.TRIPLES}/index.html": "Data Docs: data integrity and leakage",
    f"{DataDocsDirectory.EXCHANGEABILITY}/index.html": "Data Docs: exchangeability",
}
DATA_DOCS_DESCRIPTIONS = {
    DataDocsDirectory.TRIPLES: (
        "that its triples, through batch {context}, are well-formed, and that no "
        "calibration or test triple was seen in training."
    ),
    DataDocsDirectory.EXCHANGEABILITY: (
        "that each predicate's test triples are as easy for the model as its "
        "calibration triples, through batch {calibrated}. Evidently tests later batches."
    ),
}


class ReportResult(Record):
    """The path of the report's index page, and the headline of the status summary."""

    report: str
    headline: str


def _copy_data_docs(
    workspace: Workspace, live_release: Release, status_summary: StatusSummary
) -> None:
    """Copy the Data Docs of `live_release` to reports/, adding a banner to validation pages."""
    cutoffs = live_release.manifest.cutoffs
    for name, template in DATA_DOCS_DESCRIPTIONS.items():
        shutil.rmtree(workspace.reports_directory / name, ignore_errors=True)
        docs_directory = shutil.copytree(
            live_release.directory / name, workspace.reports_directory / name
        )
        tested_property = template.format(
            context=cutoffs.last_context_batch, calibrated=cutoffs.get_last_calibration_batch()
        )
        description = (
            f"This is Great Expectations' page. Before release {live_release.name} went live, "
            f"it tested {tested_property}"
        )
        for page_path in docs_directory.glob("validations/**/*.html"):
            index_url = "../" * len(page_path.relative_to(docs_directory).parts) + "index.html"
            html = page_path.read_text(encoding="utf-8")
            write_text(page_path, insert_banner(html, status_summary, description, index_url))


def write_report(workspace: Workspace) -> ReportResult:
    """Write reports/index.html and the pages that it links to, and return its path and headline."""
    live_release = workspace.releases.require_live()
    live_release.verify()
    monitoring_status = get_monitoring_status(workspace, live_release)
    status_summary = monitoring_status.summarize()
    _copy_data_docs(workspace, live_release, status_summary)
    write_current_drift_page(monitoring_status)
    status = build_live_status(monitoring_status)
    page_path = workspace.reports_directory / "index.html"
    write_page(
        page_path,
        "report.html",
        title=f"Coverage of {workspace.root.name}",
        links=REPORT_LINKS,
        generated_at=get_utc_timestamp()[:16].replace("T", " "),
        status=status,
        status_summary=status_summary,
        root_cause=monitoring_status.result.root_cause,
        **vars(build_report_data(workspace, live_release, status)),
    )
    return ReportResult(report=str(page_path), headline=status_summary.headline)
