"""Stored keys are declared apart from Python names, and a file must have exactly those keys."""

import json
from dataclasses import dataclass
from typing import Annotated, get_args

import numpy as np
import pytest

from kgcover.common.files import read_required_json
from kgcover.common.records import Record, get_stored_keys, stored_as
from kgcover.common.tensor_files import TensorRecord, load_tensors, save_tensors
from kgcover.controller.plans import InProgressMarker
from kgcover.errors import CorruptFileError
from kgcover.monitoring.ledger import Alarm
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.gate_results import GateFailure, GateResult, HeldCandidate
from kgcover.registry.manifest import (
    CoverageGuarantee,
    Manifest,
    ReleaseFile,
    ReleaseMetrics,
    SplitCounts,
    UnanswerableCounts,
)
from kgcover.registry.store import LivePointer
from kgcover.settings import ReleaseSettings


@dataclass(frozen=True)
class Example(TensorRecord):
    row_ids: Annotated[np.ndarray, stored_as("rows")]
    row_count: Annotated[int | None, stored_as("count")] = None


def test_field_is_stored_under_its_declared_key(tmp_path):
    path = tmp_path / "example.safetensors"
    Example(np.arange(3), 3).save(path)
    assert load_tensors(path).keys() == {"rows", "count"}
    loaded = Example.load(path)
    assert (loaded.row_ids.tolist(), loaded.row_count) == ([0, 1, 2], 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["count"], "lacks the key 'rows'"), (["rows", "row_count"], "unknown keys.*row_count")],
)
def test_missing_or_unknown_tensor_is_an_error(tmp_path, keys, message):
    path = tmp_path / "example.safetensors"
    save_tensors(dict.fromkeys(keys, np.arange(3)), path)
    with pytest.raises(CorruptFileError, match=message):
        Example.load(path)


def test_field_without_a_key_cannot_be_saved(tmp_path):
    @dataclass(frozen=True)
    class Undeclared(TensorRecord):
        row_count: int

    with pytest.raises(TypeError, match="row_count must declare"):
        Undeclared(1).save(tmp_path / "undeclared.safetensors")


def test_missing_or_unknown_json_key_is_an_error(released_workspace, tmp_path):
    live_release = released_workspace.releases.get_live()
    values = json.loads(live_release.get_verified_path(ReleaseFile.SPLIT_COUNTS).read_text())
    path = tmp_path / "split.json"
    path.write_text(json.dumps(values))
    assert read_required_json(SplitCounts, path).model_dump() == values
    for invalid_values in (
        values | {"renamed": 1},
        {k: v for k, v in values.items() if k != "facts"},
    ):
        path.write_text(json.dumps(invalid_values))
        with pytest.raises(CorruptFileError):
            read_required_json(SplitCounts, path)


def test_gate_failures_are_read_and_written_as_their_stored_values():
    metrics = {"mrr": 0.5, "embedding_mrr": 0.4, "chance_mrr": 0.1, "size": 3.0}
    stored_failures = [
        "it ranks true answers lower",
        "its sets are larger",
        "its embedding has learnt far less",
    ]
    values = {"facts": 20, "live": metrics, "candidate": metrics, "faults": stored_failures}
    gate_result = GateResult.model_validate_json(json.dumps(values))
    assert gate_result.failures == list(GateFailure)
    assert json.loads(gate_result.model_dump_json()) == values


def find_record_types(annotation):
    """Yield the record types under `annotation`. The keys of settings are documented names."""
    if annotation is ReleaseSettings:
        return
    if isinstance(annotation, type) and issubclass(annotation, Record):
        yield annotation
        for field in annotation.model_fields.values():
            yield from find_record_types(field.annotation)
    for argument in get_args(annotation):
        yield from find_record_types(argument)


@pytest.mark.parametrize(
    "root_type",
    [
        Manifest,
        CoverageGuarantee,
        ReleaseMetrics,
        SplitCounts,
        UnanswerableCounts,
        LivePointer,
        HeldCandidate,
        MonitoringResult,
        Alarm,
        InProgressMarker,
    ],
)
def test_every_field_of_a_stored_json_file_declares_its_key(root_type):
    for record_type in find_record_types(root_type):
        assert get_stored_keys(record_type).keys() == record_type.model_fields.keys()
        assert record_type.model_config["extra"] == "forbid"
