"""Base classes and helpers for immutable values that are stored or printed as JSON."""

from datetime import UTC, datetime
from functools import cache
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python


def stored_as(key: str) -> Any:
    """Declare a field's key in files and JSON: `count: Annotated[int, stored_as("facts")]`.

    The key is part of a format, so it stays the same when the field is renamed.
    """
    return Field(alias=key)


def get_stored_keys(record_type: type) -> dict[str, str]:
    """Return the `stored_as` key of each field of a class, by field name.

    Raises:
        TypeError: If a field declares no key, or two fields declare the same one.
    """
    return dict(_parse_stored_keys(record_type))


@cache
def _parse_stored_keys(record_type: type) -> dict[str, str]:
    keys: dict[str, str] = {}
    for name, annotation in get_type_hints(record_type, include_extras=True).items():
        if name.startswith(("_", "model_config")):
            continue
        aliases = [arg.alias for arg in get_args(annotation) if isinstance(arg, FieldInfo)]
        key = next(filter(None, aliases), None)
        if key is None or key in keys.values():
            raise TypeError(f"{record_type.__name__}.{name} must declare a unique stored_as key.")
        keys[name] = key
    return keys


class Record(BaseModel):
    """An immutable value that is serialized as JSON."""

    model_config = ConfigDict(
        frozen=True, serialize_by_alias=True, validate_by_name=True, defer_build=True
    )


class StoredRecord(Record):
    """A record that is read back from a workspace, where an unknown key is an error.

    Each field declares its key with `stored_as`.
    """

    model_config = ConfigDict(extra="forbid")


def to_json_value(value: object) -> Any:
    """Convert `value` to JSON-compatible dicts, lists and scalars. NaN and infinity become None."""
    return to_jsonable_python(value, inf_nan_mode="null")


def get_utc_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")
