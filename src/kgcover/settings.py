"""Strict schemas for configs/settings.yaml and for the options of reading and adding files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError
from ruamel.yaml import YAMLError

from kgcover.common.files import parse_yaml
from kgcover.common.records import Record
from kgcover.errors import InputError, format_suggestion


def _to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _redact_urls(text: str) -> str:
    """Redact the URLs in `text`. A URL can contain a secret, and error messages are logged."""
    return re.sub(r"(https?://)[^\s'\"]+", r"\1...", text)


Probability = Annotated[float, Field(gt=0, lt=1)]
PositiveInt = Annotated[int, Field(gt=0)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
CaseInsensitive = BeforeValidator(_to_lowercase)
# Setting values by dotted key, such as {"calibrate.target": 0.95}.
SettingOverrides = Mapping[str, object]
# Keyword arguments for a PyKEEN model class.
ModelOptions = dict[str, JsonValue]
ScoreName = Literal["graph", "softmax", "negscore", "minmax", "aps", "raps"]
CalibrationMethod = Literal["default", "kgcp", "mcp", "clustercp", "condkgcp"]
MergingDistance = Literal["manhattan", "euclidean", "cosine", "random", "none"]
DriftPolicy = Literal["default", "frozen", "recalibrate", "retrain"]

TEXT_KEYWORDS = ("words", "none")
SEPARATOR_ALIASES = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "spaces": " ",
    "whitespace": " ",
    "comma": ",",
    "semicolon": ";",
    "bar": "|",
    "pipe": "|",
}


class StrictRecord(Record):
    """A record of user-supplied values, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def from_values(cls, values: Any, source: str) -> Self:
        """Validate `values`. Raise InputError, prefixed with `source`, if any is invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            message = "\n".join(cls._format_validation_error(details) for details in error.errors())
            raise InputError(f"{source}: {message}") from None

    @classmethod
    def from_yaml(cls, path: Path) -> Self:
        """Read and validate the YAML file at `path`. Raise InputError if it is invalid."""
        try:
            values = parse_yaml(path.read_bytes())
        except (YAMLError, OSError) as error:
            # Drop the parser's indented source excerpts, and its advice to programmers.
            cause = _redact_urls(re.sub(r"(?m)^(    |To suppress this).*\n?", "", str(error)))
            raise InputError(f"{path} cannot be read as YAML: {cause}") from None
        return cls.from_values(values or {}, str(path))

    @classmethod
    def _format_validation_error(cls, details: Any) -> str:
        """Format one entry of pydantic's `ValidationError.errors()` as a sentence."""
        key = ".".join(map(str, details["loc"]))
        if key == "schedule.webhook":
            return f"{key} must be a URL, env:NAME or file:PATH."
        if details["type"] != "extra_forbidden":
            return f"{key}: {details['msg']}, got {_redact_urls(repr(details['input']))}."
        *section_path, unknown_key = details["loc"]
        suggestion = format_suggestion(str(unknown_key), cls._list_section_keys(section_path))
        return f"{key} is not a setting.{suggestion}"

    @classmethod
    def _list_section_keys(cls, section_path: list[str]) -> list[str]:
        """Return the keys of the nested record at `section_path`, or none if it is not a record."""
        fields = cls.model_fields
        for name in section_path:
            section_type = fields[name].annotation if name in fields else None
            fields = getattr(section_type, "model_fields", {})
        return [field.alias or name for name, field in fields.items()]

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.from_values({**dict(self), **changes}, "settings")


class SplitSettings(StrictRecord):
    """The `split` section: validation and held-out set sizes, and inverse predicates."""

    seed: Annotated[int, Field(ge=0)] = 0
    held_out: Annotated[float, Field(gt=0, le=0.4)] = 0.05
    tuning: Annotated[float, Field(gt=0, le=0.3)] = 0.05
    enough: PositiveInt = 99
    enough_for: dict[str, PositiveInt] = {}
    most: PositiveInt = 1000
    mirrors: Literal["detect"] | list[tuple[str, str]] = "detect"


class TrainSettings(StrictRecord):
    """The `train` section. A hyperparameter that is None takes the model's default."""

    model: Annotated[str, CaseInsensitive] = "complex"
    dimension: PositiveInt | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    regularization: NonNegativeFloat | None = None
    negatives: PositiveInt | Literal["auto", "all"] = "auto"
    options: ModelOptions = {}
    seed: Annotated[int, Field(ge=0)] = 0


class AllowedTypes(StrictRecord):
    """The entity types allowed as a predicate's head and tail."""

    head: list[str] | None = None
    tail: list[str] | None = None


def _validate_text_source(name: str) -> str:
    """Validate `score.text`, so that a misspelled keyword is not looked up as an encoder."""
    if name.lower() in TEXT_KEYWORDS:
        return name.lower()
    if re.fullmatch(r"[A-Za-z]{,7}", name):
        raise ValueError(f"expected words, none, an encoder name, or a directory such as ./{name}")
    return name


class ScoreSettings(StrictRecord):
    """The `score` section: the nonconformity score and its features."""

    name: Annotated[ScoreName, CaseInsensitive] = "graph"
    without: list[str] = []
    text: Annotated[str, Field(min_length=1), AfterValidator(_validate_text_source)] = "words"
    raps_penalty: NonNegativeFloat = 0.01
    raps_free_ranks: Annotated[int, Field(ge=0)] = 5
    types: dict[str, AllowedTypes] = {}

    @property
    def reads_text(self) -> bool:
        return self.name == "graph" and self.text != "none"

    @property
    def encoder(self) -> str | None:
        """The name or directory of the sentence encoder, or None if the score uses none."""
        return self.text if self.reads_text and self.text not in TEXT_KEYWORDS else None


class CalibrateSettings(StrictRecord):
    """The `calibrate` section: target coverages and the conformal method."""

    target: Probability = 0.9
    targets: dict[str, Probability] = {}
    confidence: Probability | None = None
    method: Annotated[CalibrationMethod, CaseInsensitive] = "default"
    merging: Annotated[MergingDistance, CaseInsensitive] = "manhattan"
    rank_cap: bool = True
    by_direction: bool = True
    phi: PositiveInt | None = None
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0

    def get_target_coverage(self, predicate: str) -> float:
        """Return the target coverage of the predicate with the label `predicate`."""
        return self.targets.get(predicate, self.target)


class CheckSettings(StrictRecord):
    """The `check` section: the significance level of the exchangeability test."""

    significance: Probability = 0.04


class MonitorSettings(StrictRecord):
    """The `monitor` section: detector sensitivity and the policy for responding to drift."""

    labels_per_false_alarm: Annotated[int, Field(ge=100)] = 200_000
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.1
    policy: Annotated[DriftPolicy, CaseInsensitive] = "default"
    size_growth: Annotated[float, Field(gt=1)] = 1.5
    graph_growth: Annotated[float, Field(gt=1)] = 1.5


def _parse_name_value_pairs(value: Any) -> Any:
    """Parse a string "NAME=VALUE,NAME=VALUE" into a dict. Return any other `value` unchanged."""
    if not isinstance(value, str):
        return value
    parts = [part.partition("=") for part in value.split(",")]
    if not all(equals_sign for _, equals_sign, _ in parts):
        raise ValueError("expected NAME=VALUE")
    return {name.strip(): text for name, _, text in parts}


def _split_on_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _resolve_separator_alias(value: Any) -> Any:
    return SEPARATOR_ALIASES.get(value.lower(), value) if isinstance(value, str) else value


def _validate_source_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise ValueError("expected one word of letters, digits, dots and dashes")
    return text


NameValuePairs = Annotated[dict[str, str], BeforeValidator(_parse_name_value_pairs)]
Separator = Annotated[str, Field(pattern=r'^[^"\r\n]+$'), BeforeValidator(_resolve_separator_alias)]
FileFormat = Literal["table", "jsonl", "parquet", "sparql", "nt", "nq", "ttl", "trig"]


class ReadOptions(StrictRecord):
    """Options that resolve ambiguities in an input file. A column is a name or a 1-based index."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    columns: NameValuePairs | None = None
    ignore: Annotated[list[str] | None, BeforeValidator(_split_on_commas)] = None
    only: NameValuePairs | None = None
    predicate: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] | None = None
    header: bool | None = None
    skip: Annotated[int, Field(ge=0)] = 0
    skip_bad: bool = False
    separator: Separator | None = None
    format: FileFormat | None = None
    date_format: str | None = None
    spaces: Literal["keep", "trim"] | None = None
    id_spaces: Literal["separate", "shared"] | None = None


class AddOptions(ReadOptions):
    """Options of `add`. `confirm` accepts files that look wrong or that retract many triples."""

    source: Annotated[str, AfterValidator(_validate_source_name)] | None = None
    retract: bool = False
    snapshot: bool = False
    proposed: bool | None = None
    similar: Literal["same", "distinct"] | None = None
    confirm: bool = False


class InboxOptions(AddOptions):
    """Options for files in the inbox. With `names`, they hold entity names instead of triples."""

    names: bool = False


class ScheduleSettings(StrictRecord):
    """The `schedule` section: the inbox, the flows' cron schedules, and the webhook."""

    name: Annotated[str, Field(pattern=r"^[\w-]+$")] = "kgcover"
    inbox: str = "inbox"
    inbox_options: dict[str, InboxOptions] = {}
    settle_seconds: NonNegativeFloat = 30
    ingest: str | None = "*/5 * * * *"
    monitor: str | None = "0 * * * *"
    refresh: str | None = "30 2 * * *"
    retrain: str | None = "30 3 * * 0"
    timezone: str = "UTC"
    port: Annotated[int, Field(gt=0, lt=65536)] = 4200
    webhook: Annotated[str, Field(pattern="^(https?://|env:|file:)")] | None = None


class HistorySettings(StrictRecord):
    """The `history` section: whether to commit and push changes to the workspace."""

    commit: bool = False
    push: bool = False


class KeepSettings(StrictRecord):
    """The `keep` section: retention limits. None means unlimited."""

    reports: PositiveInt | None = 168
    refreshed_releases: PositiveInt | None = 7
    dvc_changes: PositiveInt | None = 24
    prefect_days: PositiveInt | None = 30


class ComputeSettings(StrictRecord):
    """The `compute` section: the Dask scheduler address and the workspace lock timeout."""

    cluster: str | None = None
    wait_seconds: NonNegativeFloat = 600


class ReleaseSettings(StrictRecord):
    """The settings sections that a release depends on."""

    split: SplitSettings = SplitSettings()
    train: TrainSettings = TrainSettings()
    score: ScoreSettings = ScoreSettings()
    calibrate: CalibrateSettings = CalibrateSettings()
    check: CheckSettings = CheckSettings()

    @property
    def scoring_sections(self) -> tuple[SplitSettings, TrainSettings, ScoreSettings]:
        """The sections that determine how candidate answers are ranked."""
        return self.split, self.train, self.score


class Settings(ReleaseSettings):
    """All sections of configs/settings.yaml."""

    monitor: MonitorSettings = MonitorSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    history: HistorySettings = HistorySettings()
    keep: KeepSettings = KeepSettings()
    compute: ComputeSettings = ComputeSettings()

    def to_release_settings(self) -> ReleaseSettings:
        sections = self.model_dump(mode="json", include=set(ReleaseSettings.model_fields))
        return ReleaseSettings.model_validate(sections)

    def copy_with_overrides(self, overrides: SettingOverrides) -> Self:
        """Return a validated copy with `overrides` applied."""
        return self.from_values(apply_overrides(self.model_dump(), overrides), "settings")


def apply_overrides(values: Any, overrides: SettingOverrides) -> Any:
    """Apply `overrides` in place to `values`, a dict of sections, and return it."""
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        values.setdefault(section, {})[name] = value
    return values
