"""Handing out code. It is always read from the real source, so it cannot drift from what runs.

A script has three parts: imports, definitions and calls. The calls are written first. Each recipe
that they mention is then looked up in its module's source, with every name that it uses in turn.
A name that comes from a lab's module is copied as a definition, and any other becomes an import.
"""

import ast
import inspect
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType

import torch.nn.functional as F
from IPython.display import Markdown

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.calls import Call, Each, Yours

# A call may use the functions in these. A script gets the imports for them from this very file.
NAMESPACES = {"sg": sg, "sg.models": sg.models, "sg.layouts": sg.layouts, "F": F}
LABS, LINE = "sparsegrad_lab.labs.", 100
# JupyterLab breaks the lines of code in an output at any letter. After this, they scroll instead.
UNBROKEN = (
    '<style class="sg-code">.jp-OutputArea-output:has(.sg-code) :is(pre, pre code) '
    "{ white-space: pre; overflow-x: auto; margin-inline: 0; font-size: clamp(11px, 1vw, 13px) }"
    "</style>"
)


def show_source(*objects: Callable[..., object] | ModuleType) -> Markdown:
    """Returns the source of functions, classes or modules, highlighted."""
    code = "\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects)
    return Markdown(f"```python\n{code}```\n{UNBROKEN}")


def script(*calls: Call[object]) -> str:
    """Returns the recipes' source, and then the calls. One with no name has its result printed."""
    source, lines = _Source(), list[str]()

    def text(value: object) -> str:
        """Returns an argument as an expression. A named call first gets a line of its own."""
        if isinstance(value, Call) and value.name:
            if (line := statement(f"{value.name} = ", value, "")) not in lines:
                lines.append(line)
        elif isinstance(value, Call):
            given = ", ".join(arguments(value))
            return f"{text(value.function)}({given})"
        return value.name if isinstance(value, Call | Each | Yours) else source.refer_to(value)

    def arguments(call: Call[object]) -> list[str]:
        return [*map(text, call.args), *(f"{key}={text(value)}" for key, value in call.keywords)]

    def statement(left: str, call: Call[object], right: str) -> str:
        given = arguments(call)  # first, so that the definitions come in the order of their use
        return _wrapped(f"{left}{text(call.function)}(", given, f"){right}")

    for call in calls:
        if call.name:
            text(call)
            continue
        loops = call.leaves(Each)
        block = statement("print(", call, ")")
        for loop in reversed(loops):
            head = _wrapped(f"for {loop.name} in [", list(map(text, loop.values)), "]:")
            block = f"{head}\n{textwrap.indent(block, '    ')}"
        lines.append(block)

    yours = ", ".join(dict.fromkeys(leaf.name for call in calls for leaf in call.leaves(Yours)))
    if yours:
        lines.insert(0, f"# These names are yours, and stand for what you gave the lab: {yours}")
    return source.followed_by(lines)


def completed(text: str, *modules: ModuleType, **values: object) -> str:
    """Returns the code after all that it needs: these values, and what it uses of the modules."""
    source = _Source()
    lines = [f"{name} = {source.refer_to(value)}" for name, value in values.items()]
    for module in modules:
        source._add(module.__name__, _names(ast.parse(text), ast.Load))
    return source.followed_by([*lines, text])


def _wrapped(left: str, items: list[str], right: str) -> str:
    """Returns the items between `left` and `right`, on one line if they fit."""
    if len(line := left + ", ".join(items) + right) <= LINE:
        return line
    return "\n".join([left, *(f"    {item}," for item in items), right])


class _Source:
    """Collects definitions from the labs' modules, each after those that it uses."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._imports: dict[str, set[str]] = defaultdict(set)  # by module, or under ""
        self._seen: set[tuple[str, str]] = set()

    def refer_to(self, value: object) -> str:
        """Returns the value as an expression. Whatever that needs is added to the source."""
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
        if name and module.startswith(LABS):
            self._add(module, [name])
            return name
        key = name or type(value).__name__  # a function, or an object such as a policy
        owner = value if name else type(value)
        for prefix, namespace in NAMESPACES.items():
            if vars(namespace).get(key) is owner:
                self._add(__name__, [prefix.partition(".")[0]])
                return f"{prefix}.{name or repr(value)}"
        if name and module.startswith(sg.__name__):
            self._imports[module].add(name)
        return name or repr(value)

    def _add(self, module: str, names: Iterable[str]) -> None:
        """Adds the statements of a module that define or import these names."""
        wanted = {name for name in names if (module, name) not in self._seen}
        if not wanted:
            return
        self._seen |= {(module, name) for name in wanted}
        text = inspect.getsource(sys.modules[module])
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node, wanted)
            elif _defines(node) & wanted:
                self._seen |= {(module, name) for name in _defines(node)}
                self._add(module, _names(node, ast.Load))
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self.definitions.append("\n".join(text.splitlines()[first - 1 : node.end_lineno]))

    def _import(self, node: ast.Import | ast.ImportFrom, wanted: set[str]) -> None:
        origin = getattr(node, "module", "")
        for alias in node.names:
            if (alias.asname or alias.name.partition(".")[0]) not in wanted:
                continue
            if origin.startswith(LABS):
                self._add(origin, [alias.name])
            else:
                self._imports[origin].add(ast.unparse(alias))

    def followed_by(self, lines: list[str]) -> str:
        """Returns a script that has the imports, the definitions and then these lines."""
        return "\n\n\n".join([self.imports(), *self.definitions, "\n".join(lines)]) + "\n"

    def imports(self) -> str:
        """Returns the imports in three groups: Python's, other packages' and this library's."""
        groups: tuple[list[str], ...] = [], [], []
        for origin, names in sorted(self._imports.items()):
            for name in [", ".join(sorted(names))] if origin else sorted(names):
                root = (origin or name).split()[0].partition(".")[0]
                group = groups[0 if root in sys.stdlib_module_names else 1 + (root == sg.__name__)]
                group.append(f"from {origin} import {name}" if origin else f"import {name}")
        return "\n\n".join("\n".join(group) for group in groups if group)


def _names(node: ast.AST, use: type) -> set[str]:
    """Returns the names that are read (`ast.Load`) or assigned (`ast.Store`) inside a node."""
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defines(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return _names(node, ast.Store)
