"""Workspace paths and locking, DVC and git integration, and creating and upgrading a workspace."""
