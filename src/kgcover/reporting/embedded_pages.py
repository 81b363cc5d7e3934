"""Post-process the pages that Evidently and Great Expectations generate.

Each gets a status banner. Evidently's script and font take 3.6 MB per page, and are stored once.
"""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from kgcover.common.files import compute_checksum, write_atomically
from kgcover.monitoring.summary import StatusSummary
from kgcover.reporting.pages import render_template

SCRIPT_FILE = "index.js"
FONT_FILE = "material-ui-icons.woff2"
ASSET_LINK_PREFIX = re.compile(
    r'(?<=<script src=")(\.\./)?(?=assets/)|(?<=src: url\()(\.\./)?(?=assets/)'
)
# The <body> tag, and any banner that a stored page already has.
BODY_START_PATTERN = re.compile(r"(<body\b[^>]*>)(<!--verdict-->.*?<!--/verdict-->)?", re.DOTALL)


def _get_bundled_path(name: str) -> Path:
    """Return the path of Evidently's static file `name`, avoiding its import of several seconds."""
    package = find_spec("evidently")
    assert package and package.origin
    return Path(package.origin).parent / "nbextension" / "static" / name


def install_assets(reports_directory: Path) -> dict[str, str]:
    """Copy the script and font if missing, and return their paths relative to `reports_directory`.

    File names include a checksum, so existing pages keep the version that they were written for.
    """
    relative_paths = {}
    for name in (SCRIPT_FILE, FONT_FILE):
        relative_paths[name] = f"assets/{compute_checksum(_get_bundled_path(name))[:8]}-{name}"
        if not (path := reports_directory / relative_paths[name]).exists():
            with write_atomically(path) as temporary_path:
                shutil.copyfile(_get_bundled_path(name), temporary_path)
    return relative_paths


def externalize_assets(html: str, reports_directory: Path) -> str:
    """Return Evidently's `html` with links in place of the inline script and font."""
    relative_paths = install_assets(reports_directory)
    script = _get_bundled_path(SCRIPT_FILE).read_text(encoding="utf-8")
    html = html.replace(
        f"<script>{script}</script>", f'<script src="{relative_paths[SCRIPT_FILE]}"></script>'
    )
    return re.sub(
        r"src: url\(data:font[^)]*\)", f"src: url({relative_paths[FONT_FILE]})", html, count=1
    )


def rebase_asset_links(html: str, prefix: str) -> str:
    """Return `html` with asset links starting with `prefix`, the path to the reports directory."""
    return ASSET_LINK_PREFIX.sub(prefix, html)


def insert_banner(
    html: str, status_summary: StatusSummary, description: str, report_url: str
) -> str:
    """Return `html` with a status banner, replacing any existing one.

    `description` says what the page tested, and `report_url` links to the main report.
    """
    banner = render_template(
        "banner.html", status_summary=status_summary, description=description, report_url=report_url
    )
    return BODY_START_PATTERN.sub(
        lambda body: f"{body[1]}<!--verdict-->{banner}<!--/verdict-->", html, count=1
    )
