"""This workspace's Prefect flows. You may edit them: `kgcover upgrade` keeps your edits."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
