"""Imports point one way, as docs/architecture.md draws them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import pymask

PACKAGE, CSRC = Path(pymask.__file__).parent, Path(__file__).parents[1] / "csrc"
PUBLIC = ("__init__", "__main__", "flex", "hf", "legacy", "testing")
LAYERS = ("_api", "_patterns", "_mask", "_lazy", "_attention", "_outputs", "_backends", "_core")
GROUND = ("_compat", "_version", "_C")
MAY_INCLUDE = {
    "python": {"python", "cpu", "cuda", "runtime", "core"},
    "cpu": {"cpu", "runtime", "core"},
    "cuda": {"cuda", "runtime", "core"},
    "runtime": {"runtime"},
    "core": {"core"},
}
MODULES = {
    path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}


def imports(module):
    package = ".".join(["pymask", *module.parts[:-1]])
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_a_module_imports_only_from_below(module):
    own = module.parts[0]
    if own in PUBLIC:
        allowed = {"", *PUBLIC, *GROUND, *LAYERS}
    else:
        allowed = {*LAYERS[LAYERS.index(own) :], *GROUND} if own in LAYERS else set()
    used = {[*name.split("."), ""][1] for name in imports(module) if name.split(".")[0] == "pymask"}
    assert used <= allowed


def test_the_public_modules_leave_the_choice_of_kernels_to_the_layers_below():
    entrances = {
        "_attention": {"dispatcher", "scoring"},
        "_backends": {"binding", "request", "native"},
    }
    for module in MODULES:
        if module.parts[0] in PUBLIC[1:]:
            for _, layer, name, *_ in ([*name.split("."), "", ""] for name in imports(module)):
                assert name in entrances.get(layer, {name}), module


def test_private_parts_of_torch_are_named_in_one_file():
    def is_private(name):
        return re.match(r"(torch|Tensor)\b.*\._(?!_)", name)

    named = {
        str(module)
        for module, tree in MODULES.items()
        for name in (
            *imports(module),
            *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
        )
        if is_private(name)
    }
    assert is_private("torch._C._is_tracing")
    assert named <= {"_compat"}


def test_private_parts_of_transformers_are_named_in_one_file():
    named = {
        str(module)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if module.parts[0] == "hf"
        and isinstance(node, ast.Attribute)
        and re.match(r"_(?!_|formula|replace)", node.attr)
        if ast.unparse(node.value) not in ("self", "sys")
    }
    assert named == {"hf/_upstream"}


@pytest.mark.toolchain
def test_native_code_includes_only_from_below():
    for path in CSRC.glob("*/*"):
        source, own = path.read_text(), path.parent.name
        assert set(re.findall(r'#include "([^/"]*)', source)) <= MAY_INCLUDE[own], path
        assert own == "python" or "pybind11" not in source, path
