"""Write Evidently's pages: one for each monitoring check, and one for the current result."""

from pathlib import Path

from kgcover.common.files import write_text
from kgcover.controller.monitoring_status import MonitoringStatus
from kgcover.reporting.embedded_pages import externalize_assets, insert_banner, rebase_asset_links
from kgcover.workspace.paths import Workspace

CURRENT_DRIFT_PAGE = "drift.html"
PAGE_DESCRIPTION = (
    "This is Evidently's page. For each predicate and direction it tests whether the answer sets "
    "of release {release} have missed too many new triples since calibration, through batch "
    "{check}. Under Tests, a failed test is an alarm, and a warning is low coverage that sampling "
    "variation may explain."
)


def get_check_page_path(workspace: Workspace, check_number: int) -> Path:
    return workspace.reports_directory / "checks" / f"check-{check_number:06}.html"


def _format_checksum_comment(status: MonitoringStatus) -> str:
    """Return the HTML comment that ends a page and holds the checksum of its tests' inputs."""
    return f"<!-- {status.compute_checksum()} -->"


def _finalize_page(status: MonitoringStatus, html: str, root_prefix: str) -> str:
    """Move the assets of `html` to files, and add the status banner and the checksum comment.

    `root_prefix` is the relative path from the page to the reports directory, such as "../".
    """
    description = PAGE_DESCRIPTION.format(
        release=status.release.name, check=status.last_evaluated_batch
    )
    html = externalize_assets(html, status.workspace.reports_directory)
    html = rebase_asset_links(html, root_prefix)
    html = insert_banner(html, status.summarize(), description, f"{root_prefix}index.html")
    checksum_comment = _format_checksum_comment(status)
    return html.removesuffix(checksum_comment) + checksum_comment


def write_check_page(status: MonitoringStatus) -> None:
    """Write the Evidently snapshot and the HTML page of the latest monitoring check."""
    from kgcover.monitoring.evidently_report import render_check_page, save_snapshot

    check = status.get_evidently_check()
    check_number = status.result.check_number
    title = f"Batch {check_number}: {status.summarize().headline}"
    save_snapshot(check, title, status.workspace.reports_directory / "evidently")
    html = _finalize_page(status, render_check_page(check), root_prefix="../")
    write_text(get_check_page_path(status.workspace, check_number), html)


def _read_current_page(status: MonitoringStatus) -> str | None:
    """Return the HTML of an existing page that has the current checksum, if there is one."""
    checksum_comment = _format_checksum_comment(status)
    for path in (
        status.workspace.reports_directory / CURRENT_DRIFT_PAGE,
        get_check_page_path(status.workspace, status.result.check_number),
    ):
        if path.exists():
            html = path.read_text(encoding="utf-8", errors="replace")
            if html.endswith(checksum_comment):
                return html
    return None


def write_current_drift_page(status: MonitoringStatus) -> None:
    """Write drift.html. Evidently is rerun only if no existing page has the current checksum."""
    html = _read_current_page(status)
    if not html:
        from kgcover.monitoring.evidently_report import render_check_page

        html = render_check_page(status.get_evidently_check())
    page_path = status.workspace.reports_directory / CURRENT_DRIFT_PAGE
    write_text(page_path, _finalize_page(status, html, root_prefix=""))
