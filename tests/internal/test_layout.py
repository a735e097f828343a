"""The rules of docs/architecture.md that import-linter cannot see."""

import ast
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab._internal import ops

PACKAGE = Path(sg.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.startswith("__")


def foreign_names(tree, ours):
    """Private names that it reads or imports but we never define, and nn.Module's in any form."""
    of_a_module = set(filter(is_private, dir(nn.Conv1d(1, 1, 1))))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.alias | ast.ImportFrom):
            name = next(getattr(node, f) for f in ("attr", "name", "module") if hasattr(node, f))
            yield from set(filter(is_private, name.split("."))) - ours
        for field in ("attr", "name", "value"):
            yield from of_a_module.intersection(filter(is_private, [getattr(node, field, None)]))


def test_private_torch_names_stand_in_one_file():
    ours = {"_replace", "_fields", "_asdict", "_make"}  # NamedTuple's
    ours |= {path.stem for path in PACKAGE.rglob("_*")}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr)
    found = {path: names for path, tree in TREES.items() if (names := {*foreign_names(tree, ours)})}
    assert "_C" in found.pop("_internal/torch_private.py")
    assert found == {}


def test_the_table_of_ops_names_real_ops_and_each_once():
    names = [name for names in ops.TABLE for name in names.split()]
    assert len(names) == len(set(names))
    unknown = {name for name in names if "*" not in name and not hasattr(torch.ops.aten, name)}
    assert unknown <= {"_fused_rms_norm"}  # which is newer than the oldest torch that we allow


def test_no_code_is_run_from_a_string():
    calls = (node for tree in TREES.values() for node in ast.walk(tree) if type(node) is ast.Call)
    assert not {"exec", "eval", "compile"} & {getattr(call.func, "id", "") for call in calls}


def test_importing_the_library_loads_nothing_that_draws_or_compiles():
    program = "import sys, sparsegrad_lab; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"matplotlib", "ipywidgets", "torchvision", "numba"} & set(loaded)
