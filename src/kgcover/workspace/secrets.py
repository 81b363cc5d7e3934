"""Storage of the webhook URL, which is a credential, outside version control."""

import logging
import os

from kgcover.common.files import write_atomically, write_text
from kgcover.errors import SettingsError
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import update_settings

logger = logging.getLogger(__name__)

WEBHOOK_SECRET_PATH = ".secrets/webhook"


def resolve_webhook_url(workspace: Workspace) -> str | None:
    """Return the URL that `schedule.webhook` gives as env:NAME, file:PATH or a literal, or None."""
    setting = workspace.read_settings().schedule.webhook or ""
    scheme, _, location = setting.partition(":")
    if scheme == "env":
        url = os.environ.get(location)
    elif scheme == "file":
        path = workspace.root / location
        url = path.read_text(encoding="utf-8") if path.is_file() else None
    else:
        return setting or None
    if not url:
        raise SettingsError(
            f"schedule.webhook is {setting!r}, but that location is missing or empty."
        )
    return url.strip()


def move_webhook_to_secret_file(workspace: Workspace) -> None:
    """Move a literal webhook URL from configs/settings.yaml to a private, git-ignored file."""
    url = workspace.read_settings().schedule.webhook or ""
    if not url.startswith("http"):
        return
    path = workspace.root / WEBHOOK_SECRET_PATH
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_text(path.with_name(".gitignore"), "*\n")
    with write_atomically(path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_text(f"{url}\n", encoding="utf-8")
    update_settings(workspace, {"schedule.webhook": f"file:{WEBHOOK_SECRET_PATH}"})
    logger.info(
        f"Moved the webhook URL from configs/settings.yaml to {WEBHOOK_SECRET_PATH}, "
        "which git ignores."
    )
