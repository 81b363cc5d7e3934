"""Rules on the imports between kgcover's packages and modules."""

import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import kgcover
from kgcover.scoring import features

LAYERS = [
    ["common"],
    ["data"],
    ["models", "conformal"],
    ["scoring"],
    ["registry"],
    ["monitoring", "validation"],
    ["inference"],
    ["workspace"],
    ["pipeline"],
    ["reporting", "ingestion", "lifecycle"],
    ["controller"],
    ["benchmarks"],
    ["scheduling", "server"],
    ["api"],
    ["cli"],
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
SOURCE_DIRECTORY = Path(kgcover.__file__).parent


def get_module_name(path):
    parts = path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def get_package_name(module):
    return module.split(".")[1]


# The root module is omitted: it re-exports the top layer, and every layer may read its version.
SOURCES = {
    get_module_name(path): path.read_text(encoding="utf-8")
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    if path != SOURCE_DIRECTORY / "__init__.py"
}


@cache
def parse_module(module):
    return ast.parse(SOURCES[module])


def find_runtime_imports(node):
    """Return the kgcover modules imported under `node`, in functions too, unless TYPE_CHECKING."""
    match node:
        case ast.Import():
            return {alias.name for alias in node.names} & SOURCES.keys()
        case ast.ImportFrom():
            assert not node.level, "Imports must be absolute."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return {name if name in SOURCES else node.module for name in names} & SOURCES.keys()
        case ast.expr():
            return set()
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            children = node.orelse
        case _:
            children = ast.iter_child_nodes(node)
    return {module for child in children for module in find_runtime_imports(child)}


def test_lazy_imports_are_found_and_type_checking_imports_are_not():
    source = """
if TYPE_CHECKING:
    from kgcover.common.files import read_json
def load():
    import kgcover.errors
    from kgcover.common import arrays
    from kgcover.settings import Settings
"""
    expected = {"kgcover.errors", "kgcover.common.arrays", "kgcover.settings"}
    assert find_runtime_imports(ast.parse(source)) == expected


def test_packages_import_only_lower_layers_and_only_scheduling_imports_prefect():
    for module, source in SOURCES.items():
        package = get_package_name(module)
        if package not in LAYER_INDICES:
            continue
        imported_packages = set(map(get_package_name, find_runtime_imports(parse_module(module))))
        for imported in imported_packages - {package}:
            assert LAYER_INDICES.get(imported, -1) < LAYER_INDICES[package], (module, imported)
        assert package == "scheduling" or not re.search(r"(from|import) prefect", source), module


@pytest.mark.parametrize("package", LAYER_INDICES)
def test_package_has_no_import_cycle(package):
    import_graph = {
        module: find_runtime_imports(parse_module(module))
        for module in SOURCES
        if get_package_name(module) == package
    }
    try:
        TopologicalSorter(import_graph).prepare()
    except CycleError as error:
        pytest.fail("Import cycle: " + " imports ".join(reversed(error.args[1])))


def test_no_untyped_dict_passes_between_packages():
    for module in map(get_module_name, SOURCE_DIRECTORY.glob("*/*.py")):
        for node in ast.walk(parse_module(module)):
            if not isinstance(node, ast.ImportFrom) or node.module not in SOURCES:
                continue
            is_same_package = get_package_name(node.module) == get_package_name(module)
            # A page's figures are Plotly's own JSON.
            if is_same_package or node.module.endswith(".pages"):
                continue
            for alias in node.names:
                signature = re.search(rf"(?s)\ndef {alias.name}\(.*?:\n", SOURCES[node.module])
                assert not signature or "dict[str, Any]" not in signature[0], (module, alias.name)


def test_feature_constants_equal_their_index_in_feature_names():
    indices = [getattr(features, name) for name in features.FEATURE_NAMES]
    assert indices == list(range(features.GRAPH_FEATURE_COUNT))
