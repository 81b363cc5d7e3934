"""Data Docs: Great Expectations' HTML pages for a suite and its result, made to work offline."""

import re
import shutil
from pathlib import Path
from types import CodeType
from typing import Any

from great_expectations.render.view import DefaultJinjaPageView
from jinja2.bccache import Bucket, BytecodeCache

REMOTE_ASSET_PATTERN = r"(?s)<script\b.*?</script>|<style\b.*?</style>|<(link|img)\b[^>]*>"
OFFLINE_STYLE = """<style>body{font:15px/1.5 system-ui,sans-serif;margin:1rem 2rem}
table{border-collapse:collapse;margin:.5rem 0}
td,th{border:1px solid #ddd;padding:.2rem .5rem;text-align:left}nav,footer,
.modal,.btn,.collapse,[data-toggle=collapse],.navbar,.col-lg-2,.col-md-2,.ge-expectation-editing-toggle{display:none}
.fa-check-circle:before{content:"passed";color:#22824d}.fa-times:before{content:"failed";color:#c0392b}
i{font-style:normal}</style></head>"""


class _MemoryBytecodeCache(BytecodeCache):
    """Compiled Jinja templates, by template name and source checksum."""

    def __init__(self) -> None:
        self._code: dict[tuple[str, str], CodeType | None] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.code = self._code.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._code[bucket.key, bucket.checksum] = bucket.code


_BYTECODE_CACHE = _MemoryBytecodeCache()


class CachedPageView(DefaultJinjaPageView):
    """The default page view, with its templates compiled once per process.

    Great Expectations creates a Jinja environment for each section of each site, and compiling the
    templates takes several times longer than validating.
    """

    def __init__(
        self, custom_styles_directory: str | None = None, custom_views_directory: str | None = None
    ) -> None:
        super().__init__(custom_styles_directory, custom_views_directory)
        self.env.bytecode_cache = _BYTECODE_CACHE


def build_site_config(site_directory: Path) -> dict[str, Any]:
    """Return the configuration of a Data Docs site that is written to `site_directory`."""
    view = {"module_name": __name__, "class_name": CachedPageView.__name__}
    return {
        "class_name": "SiteBuilder",
        "show_how_to_buttons": False,
        "store_backend": {
            "class_name": "TupleFilesystemStoreBackend",
            "base_directory": str(site_directory.resolve()),
        },
        "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
        "site_section_builders": {"expectations": {"view": view}, "validations": {"view": view}},
    }


def write_data_docs(context: Any, site_directory: Path) -> None:
    """Build the site of `context`, which `build_site_config(site_directory)` configured.

    Scripts, styles and images are removed: the pages would load them from the internet, which
    discloses each visit. The default index page needs a script, so a redirect to the validation
    result replaces it.
    """
    context.build_data_docs(build_index=False)
    shutil.rmtree(site_directory / "static", ignore_errors=True)
    result_page = next(site_directory.glob("validations/**/*.html"))
    result_url = result_page.relative_to(site_directory).as_posix()
    (site_directory / "index.html").write_text(
        f'<html><head><meta http-equiv="refresh" content="0; url={result_url}"></head></html>',
        encoding="utf-8",
    )
    for page in site_directory.rglob("*.html"):
        html = re.sub(REMOTE_ASSET_PATTERN, "", page.read_text(encoding="utf-8"))
        page.write_text(html.replace("</head>", OFFLINE_STYLE, 1), encoding="utf-8")
