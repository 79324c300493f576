"""Where a live object comes from, and its source text with the edits that let it stand alone."""

import ast
import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import torch

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


class NotCapturable(Exception):
    """An object cannot be written as source; the message says which and why."""


def is_installed(module: str | None) -> bool:
    """Whether a script anywhere on this interpreter may import `module`. opparity counts as absent."""
    root = (module or "").partition(".")[0]
    if root in ("opparity", "__main__") or sys.modules.get(root) is None:
        return False
    loaded = vars(sys.modules[root])
    file = loaded.get("__file__") or next(iter(loaded.get("__path__", ())), None)
    if file is None:
        return root in sys.stdlib_module_names
    # These may be built in a folder of their own, and are never the user's code.
    return root in ("torch", "triton") or any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def user_namespaces() -> list[dict[str, Any]]:
    modules = list(sys.modules.items())
    roots = {name for name, _ in modules if "." not in name and not is_installed(name)} - {"opparity"}
    return [vars(module) for name, module in modules if name.split(".")[0] in roots and isinstance(module, ModuleType)]


def unwrapped(value: object) -> list[Any]:
    """What lies inside the decorators around `value`, outermost first."""
    layers = [value]
    while len(layers) < 16:
        # The last two are where torch.library.custom_op and Triton keep the user's function.
        inner = (getattr(layers[-1], name, None) for name in ("__func__", "fget", "__wrapped__", "_init_fn", "fn"))
        if (found := next((layer for layer in inner if callable(layer)), None)) is None:
            break
        layers.append(found)
    return layers[1:]


def is_user_function(value: object) -> bool:
    return isinstance(value, FunctionType) and not is_installed(value.__globals__.get("__name__"))


def methods(cls: type) -> list[FunctionType]:
    """The functions written in the body of `cls`, without their decorators."""
    layers = [layer for member in vars(cls).values() for layer in (member, *unwrapped(member))]
    return [f for f in layers if is_user_function(f) and f.__code__.co_qualname.split(".")[-2:-1] == [cls.__name__]]


class Source:
    """One parsed file or notebook cell, and the replacements to make when text is cut from it."""

    def __init__(self, filename: str, namespace: dict[str, Any], what: str) -> None:
        lines = linecache.getlines(filename, namespace)
        self._missing = NotCapturable(f"{what}: its source was not found in {filename}; define it in a file")
        try:
            self.tree = _parse("".join(lines))
        except SyntaxError as error:
            raise self._missing from error
        # Columns in the tree count UTF-8 bytes.
        self._lines = [line.encode() for line in lines]
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._edits: dict[tuple[int, int], str] = {}

    def function(self, code: CodeType) -> Function:
        found = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, Function)
            and getattr(node, "name", "<lambda>") == code.co_name
            and _first_line(node) == code.co_firstlineno
            and (not isinstance(node, ast.Lambda) or _holds(node.body, code))
        ]
        if not found:
            raise self._missing
        return found[-1]  # The walk is breadth first, so this is the innermost.

    def class_(self, cls: type) -> ast.ClassDef:
        lines = [method.__code__.co_firstlineno for method in methods(cls)][:1]
        scope: list[Any] = [self.tree]
        for name in cls.__qualname__.replace(".<locals>", "").split("."):
            scope = [node for outer in scope for node in statements(outer) if getattr(node, "name", None) == name]
        found = [node for node in scope if all(node.lineno <= line <= node.end_lineno for line in lines)]
        if not found or not isinstance(found[-1], ast.ClassDef):
            raise self._missing
        return found[-1]

    def replace(self, node: ast.AST, text: str) -> None:
        self._edits[self._span(node)] = text

    def rename(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, name: str) -> None:
        line, old = self._lines[node.lineno - 1], node.name.encode()
        keyword = b"class" if isinstance(node, ast.ClassDef) else b"def"
        start = self._starts[node.lineno - 1] + line.index(old, line.index(keyword) + len(keyword))
        self._edits[start, start + len(old)] = name

    def text(self, node: Any, decorated: bool) -> str:
        position, end = self._span(node)
        first = _first_line(node) if decorated else node.lineno
        indent = len(self._lines[first - 1]) - len(self._lines[first - 1].lstrip())
        if first < node.lineno:
            position = self._starts[first - 1] + indent
        edits, data, pieces = self._dedents(node, first, indent) | self._edits, b"".join(self._lines), []
        for start, stop in sorted(edits, key=lambda span: (span[0], -span[1])):
            if position <= start and stop <= end:
                pieces += [data[position:start].decode(), edits[start, stop]]
                position = stop
        return "".join([*pieces, data[position:end].decode()])

    def _dedents(self, node: Any, first: int, indent: int) -> dict[tuple[int, int], str]:
        """Lines that continue a string are data, and keep their indentation; docstrings are not."""
        docstrings = [child.value for child in ast.walk(node) if isinstance(child, ast.Expr)]
        strings: list[Any] = [n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.JoinedStr)]
        kept = {row for n in strings if n not in docstrings for row in range(n.lineno, n.end_lineno)}
        rows = [row for row in range(first, node.end_lineno) if row not in kept and self._lines[row][:indent].isspace()]
        return {(self._starts[r], self._starts[r] + len(self._lines[r][:indent].rstrip(b"\n"))): "" for r in rows}

    def _span(self, node: Any) -> tuple[int, int]:
        return self._starts[node.lineno - 1] + node.col_offset, self._starts[node.end_lineno - 1] + node.end_col_offset


_parse = functools.lru_cache(maxsize=16)(ast.parse)


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _holds(body: Any, code: CodeType) -> bool:
    """Whether the instructions of a lambda come from this expression."""
    spans: list[Any] = [step.positions for step in dis.get_instructions(code) if step.opname != "RETURN_VALUE"]
    return all(
        (body.lineno, body.col_offset) <= (span.lineno, span.col_offset)
        and (span.end_lineno, span.end_col_offset) <= (body.end_lineno, body.end_col_offset)
        for span in spans
        if span.end_col_offset
    )


def statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Every node of one scope, in order, without entering the scopes inside it."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, Function | ast.ClassDef):
            yield from statements(child)


def _bound(scope: ast.AST) -> set[str]:
    names, nodes = set(), list(statements(scope))
    looped = {id(name) for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and id(node) not in looped:
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):
            names.add(name)
    return names - {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}


class Use(NamedTuple):
    """A name that the text takes from outside. `late` ones are read on a call, not when the definition runs."""

    node: ast.Name | ast.Global | ast.Nonlocal
    late: bool
    annotation: ast.expr | None = None


def free_uses(node: ast.AST, bound: frozenset[str] = frozenset(), late: bool = False) -> Iterator[Use]:
    declared = isinstance(node, ast.Global) or (isinstance(node, ast.Nonlocal) and not bound.issuperset(node.names))
    if declared or (isinstance(node, ast.Name) and node.id not in bound):
        yield Use(cast(ast.Name, node), late)
    elif isinstance(node, _Comprehension):
        targets = {name.id for loop in node.generators for name in ast.walk(loop.target) if isinstance(name, ast.Name)}
        yield from free_uses(node.generators[0].iter, bound, late)
        bound |= targets
    members: set[str] = set()
    for field, value in ast.iter_fields(node):
        for child in (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, ast.AST)):
            if field == "body" and isinstance(node, Function):
                yield from free_uses(child, bound | _bound(node), True)
            elif field == "body" and isinstance(node, ast.ClassDef):
                # A class body sees its earlier members; the methods in it do not.
                for use in free_uses(child, bound, late):
                    stored = isinstance(use.node, ast.Name) and isinstance(use.node.ctx, ast.Store)
                    if (use.late and not late) or not (stored or getattr(use.node, "id", None) in members):
                        yield use
                members |= _bound(ast.Module([child], []))  # type: ignore[list-item]
            elif field in ("annotation", "returns") and isinstance(child, ast.expr):
                yield from (use._replace(annotation=child) for use in free_uses(child, bound, late))
            else:
                yield from free_uses(child, bound, late)


def defaults(node: Function, function: FunctionType) -> Iterator[tuple[ast.expr, object]]:
    """Each default as written, with the value that it has now."""
    yield from zip(reversed(node.args.defaults), reversed(function.__defaults__ or ()), strict=False)
    for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        if default is not None and argument.arg in (function.__kwdefaults__ or {}):
            yield default, (function.__kwdefaults__ or {})[argument.arg]


def visible(namespace: dict[str, Any], functions: list[FunctionType]) -> dict[str, tuple[object, Any]]:
    """For each name that these functions can see: the cell or namespace that holds it, and its value."""
    scope: dict[str, tuple[object, Any]] = {name: (namespace, value) for name, value in namespace.items()}
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                scope[name] = (cell, cell.cell_contents)
    return scope


def attributes(node: ast.ClassDef, cls: type) -> Iterator[tuple[ast.expr, object]]:
    """Each class attribute as written, with the value that it has now."""
    for statement in node.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if name in vars(cls) and not inspect.isdatadescriptor(vars(cls)[name]):
                    yield value, vars(cls)[name]


def is_stale(node: ast.expr, value: object, scope: dict[str, Any]) -> bool:
    """Whether running this part of a class statement again cannot be trusted to give `value`."""
    if isinstance(node, ast.Constant):
        return not spells(node, value)
    names = [use.node.id for use in free_uses(node) if isinstance(use.node, ast.Name)]
    drawn = isinstance(value, torch.Tensor)
    return drawn or any(name not in scope and not hasattr(builtins, name) for name in names)


def spells(node: ast.expr, value: object) -> bool:
    try:
        return repr(ast.literal_eval(node)) == repr(value)
    except (ValueError, TypeError):
        return False


def require_installed_imports(node: ast.AST) -> None:
    for child in ast.walk(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            names = [child.module or ""] if isinstance(child, ast.ImportFrom) else [item.name for item in child.names]
            roots = [name.partition(".")[0] for name in names]
            if getattr(child, "level", 0) or any(root in sys.modules and not is_installed(root) for root in roots):
                raise NotCapturable(f"`{ast.unparse(child)}` inside a function: move it to the top of the file")


def is_loadable(namespace: dict[str, Any]) -> bool:
    """Whether a script can run this module's file, with no need for opparity."""
    homes = [v.__name__ if isinstance(v, ModuleType) else getattr(v, "__module__", "") for v in namespace.values()]
    if any(str(home).partition(".")[0] == "opparity" for home in (namespace.get("__name__"), *homes)):
        return False
    return namespace.get("__name__") not in ("__main__", "__mp_main__") and bool(namespace.get("__file__"))


def custom_operator(qualified_name: str) -> object | None:
    values = [value for namespace in user_namespaces() for value in namespace.values()]
    operators = [value for value in values if type(value) is torch.library.CustomOpDef]
    return next((operator for operator in operators if f"({qualified_name})" in repr(operator)), None)


def making(source: Source, value: object, inner: FunctionType, depth: int) -> tuple[str, list[ast.AST]]:
    """The name and the statement that made a wrapper of `inner`, then those that register things on it."""
    symbol = next((key for key, item in inner.__globals__.items() if item is value), None)
    if symbol is None:
        node = source.function(inner.__code__)
        return inner.__name__, [node] if len(getattr(node, "decorator_list", ())) == depth else []
    found: list[ast.AST] = []
    for statement in statements(source.tree):
        match statement:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) if name == symbol:
                found = [statement]
            case ast.FunctionDef() | ast.Expr() if found:
                heads = statement.decorator_list if isinstance(statement, ast.FunctionDef) else [statement]
                pattern = rf"{symbol}\.(register_|def)|torch\.library\.register_\w+\({symbol}\b"
                found += [statement] if any(re.match(pattern, ast.unparse(head)) for head in heads) else []
    return symbol, found
