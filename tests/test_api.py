"""The public API: lazy import, introspection, and agreement with the implementation's types."""

import ast
import inspect
import pydoc
import re
import subprocess
import sys
from enum import StrEnum
from typing import TypeAliasType, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest
from pydantic import BaseModel

import kgcover
from kgcover import Predictor
from kgcover.api import results
from kgcover.controller import adoption, batch_labels, loading, operations, plans, report, rollback
from kgcover.controller.status import get_status
from kgcover.inference import responses
from kgcover.ingestion import nodes, review, triples
from kgcover.lifecycle.history import prune_releases
from kgcover.reporting.misses import list_misses
from kgcover.reporting.status import LiveStatus
from kgcover.server.app import serve
from kgcover.settings import AddOptions, ReadOptions
from kgcover.workspace import scaffold
from kgcover.workspace.upgrade import upgrade_workspace

IMPLEMENTATIONS = {
    "add": triples.add_triples,
    "add_names": nodes.add_names,
    "adopt": adoption.adopt_model,
    "init": scaffold.init,
    "load": loading.load,
    "mark": batch_labels.mark_batches,
    "misses": list_misses,
    "monitor": operations.monitor_coverage,
    "promote": operations.promote_candidate,
    "propose": Predictor.propose,
    "prune": prune_releases,
    "recalibrate": operations.recalibrate_thresholds,
    "report": report.write_report,
    "retrain": operations.retrain_model,
    "revert": batch_labels.revert_batches,
    "review": review.review_triples,
    "rollback": rollback.roll_back_release,
    "run": operations.run_loop,
    "serve": serve,
    "status": get_status,
    "upgrade": upgrade_workspace,
}
# The subclasses that an implementation returns always, or only in some cases.
RETURNED_SUBCLASSES = {"monitor": plans.MonitorCommandResult}
OPTIONAL_SUBCLASSES = {"recalibrate": plans.RecalibrationPreview, "status": LiveStatus}
PREDICTOR_METHODS = "ask ask_many ask_frame stream propose search reload pykeen_model"
PUBLIC_CALLABLES = [
    *(getattr(kgcover, name) for name in IMPLEMENTATIONS),
    *(getattr(Predictor, name) for name in PREDICTOR_METHODS.split()),
]
RESULT_TYPES = [
    value
    for module in (results, responses)
    for value in vars(module).values()
    if is_typeddict(value)
]


def describe_json_type(annotation):
    """Return a value that is equal for a pydantic record and the TypedDict of its JSON form."""
    if isinstance(annotation, TypeAliasType):
        return describe_json_type(annotation.__value__)
    if inspect.isclass(annotation) and issubclass(annotation, StrEnum):
        return str
    if is_typeddict(annotation):
        return {key: describe_json_type(hint) for key, hint in get_type_hints(annotation).items()}
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return [describe_json_type(arguments[0])]
    if origin is Union:
        return tuple(map(describe_json_type, arguments))
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        annotation.model_rebuild()
        return {
            field.serialization_alias or name: describe_json_type(field.annotation)
            for name, field in annotation.model_fields.items()
        }
    return annotation


def get_defaults(function):
    """Return the default of each named parameter of `function`, except the first."""
    _, *parameters = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in parameters if item.kind != item.VAR_KEYWORD}


def get_option_defaults(option_model, *excluded_names):
    fields = option_model.model_fields.items()
    return {name: field.default for name, field in fields if name not in excluded_names}


def test_import_loads_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); import kgcover; dir(kgcover); "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    packages = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(packages) - sys.stdlib_module_names == {"kgcover"}


def test_dir_lists_only_the_public_names():
    expected = {*IMPLEMENTATIONS, "InputError", "KgcoverError", "Predictor", "Workspace"}
    assert set(kgcover.__all__) == expected
    assert set(dir(kgcover)) == expected | {"__version__"}
    assert all(callable(getattr(kgcover, name)) for name in expected)


@pytest.mark.parametrize("function", PUBLIC_CALLABLES, ids=lambda function: function.__qualname__)
def test_help_gives_parameters_result_and_example(function):
    signature = inspect.signature(function)
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    for name, parameter in signature.parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD
        if name != "self":
            assert parameter.annotation is not parameter.empty
            assert re.search(rf"(?m)^ {{8}}{name}: \S", text), name
    assert "Returns:" in text or signature.return_annotation is None
    example = inspect.cleandoc(function.__doc__.partition("Example:")[2])
    assert ast.parse(example).body
    assert f".{function.__name__}(" in example


@pytest.mark.parametrize("result_type", RESULT_TYPES, ids=lambda value: value.__name__)
def test_every_result_key_is_documented(result_type):
    documented_types = filter(is_typeddict, (result_type, *result_type.__orig_bases__))
    text = "\n".join(documented_type.__doc__ for documented_type in documented_types)
    documented_keys = re.findall(r"(?m)^    (\w+): ", text)
    assert sorted(documented_keys) == sorted(get_type_hints(result_type))


@pytest.mark.parametrize("name", sorted(IMPLEMENTATIONS.keys() - {"init", "load", "serve"}))
def test_result_keys_and_types_match_the_record(name):
    result_type = get_type_hints(getattr(kgcover, name))["return"]
    record_type = RETURNED_SUBCLASSES.get(name) or get_type_hints(IMPLEMENTATIONS[name])["return"]
    expected = describe_json_type(OPTIONAL_SUBCLASSES.get(name, record_type))
    assert describe_json_type(result_type) == expected
    if is_typeddict(result_type):
        assert result_type.__required_keys__ == describe_json_type(record_type).keys()


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_parameters_match_the_implementation(name):
    option_defaults = {
        "add": get_option_defaults(AddOptions),
        "add_names": get_option_defaults(AddOptions, "source", "retract", "snapshot", "proposed"),
        "review": get_option_defaults(AddOptions, "retract", "snapshot", "proposed")
        | {"source": review.REVIEW_SOURCE},
    }.get(name, {})
    expected = get_defaults(IMPLEMENTATIONS[name])
    actual = get_defaults(getattr(kgcover, name))
    assert actual == expected | option_defaults
    assert [parameter for parameter in actual if parameter in expected] == list(expected)


@pytest.mark.parametrize("method", [Predictor.ask_many, Predictor.ask_frame, Predictor.stream])
def test_bulk_query_options_match_the_option_model(method):
    expected = {"queries": inspect.Parameter.empty, "explain": False, "top": None}
    assert get_defaults(method) == expected | get_option_defaults(ReadOptions)


@pytest.mark.parametrize("name", ["format", "spaces", "id_spaces", "similar"])
def test_option_choices_match_the_option_model(name):
    parameter = inspect.signature(kgcover.add).parameters[name]
    assert parameter.annotation == AddOptions.model_fields[name].annotation


def test_function_accepts_a_workspace_or_a_path(empty_workspace):
    workspaces = (empty_workspace, empty_workspace.root, str(empty_workspace.root))
    first, *others = map(kgcover.status, workspaces)
    assert others == [first, first]
    assert type(first) is dict
    assert first.keys() == results.WorkspaceStatus.__required_keys__


def test_unknown_option_raises_input_error(empty_workspace):
    with pytest.raises(kgcover.InputError, match="snapshot"):
        kgcover.add(empty_workspace, [("a", "b", "c")], snapshto=True)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (kgcover.misses, {"batch": "2"}, "batch must be an integer, got '2'"),
        (kgcover.prune, {"keep": "3"}, "keep must be an integer, got '3'"),
        (kgcover.revert, {"batches": "2"}, "batches must be a list of integers, got '2'"),
        (kgcover.mark, {"batches": ["2"], "proposed": True}, "must be an integer, got '2'"),
    ],
)
def test_argument_of_the_wrong_type_is_an_input_error(
    empty_workspace, function, arguments, message
):
    with pytest.raises(kgcover.InputError, match=message):
        function(empty_workspace, **arguments)


def test_load_takes_a_release_number_and_names_a_missing_directory(released_workspace):
    predictor = kgcover.load(released_workspace, release=1)
    assert (
        repr(predictor) == f"Predictor(release={kgcover.status(released_workspace)['release']!r})"
    )
    with pytest.raises(kgcover.InputError, match="missing is not a directory"):
        kgcover.load(released_workspace.root / "missing")


def test_read_options_apply_to_a_list_of_queries(released_workspace):
    predictor = kgcover.load(released_workspace)
    columns = {"head": 1, "predicate": 3, "tail": 2}
    expected = predictor.ask_many([("e1", "treats", "?")], top=3)
    assert predictor.ask_many([("e1", "?", "treats")], top=3, columns=columns) == expected
    with pytest.raises(kgcover.InputError, match="explian"):
        predictor.ask_many([("e1", "treats", "?")], explian=True)
