"""Turns live functions, classes and objects into source for a script that runs without opparity."""

import ast
import builtins
import contextlib
import enum
import keyword
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opparity._checks.reruns import function_source
from opparity._models.segment import Segment, Standalone
from opparity._repro import modules, rendering, sources
from opparity._repro.literals import Sidecar, literal
from opparity._repro.sources import NotCapturable, Source

_Scope = dict[str, tuple[object, Any]]
_LOADED_WITH_TORCH = re.compile(
    r"torch(\.(nn(\.functional|\.init)?|linalg|fft|special|autograd(\.function)?|optim|cuda|library))?"
)


class _Cycle(Exception):
    """An object is needed before its own definition is complete."""


class Capture:
    """Collects the imports and definitions that the expressions it hands out rely on."""

    def __init__(self, sidecar: Sidecar, reserved: Iterable[str] = ()) -> None:
        self.sidecar = sidecar
        self.imports: list[str] = []
        self.definitions: list[str] = []
        taken = (*dir(builtins), *keyword.kwlist, "load", "Path", "sys", "importlib", *reserved)
        self._owners: dict[str, Hashable] = dict.fromkeys(taken) | {"torch": id(torch), "sys": id(sys)}
        # Holding each object keeps its id from being reused.
        self._names: dict[int, tuple[str, object]] = {id(torch): ("torch", torch)}
        self._assigned: dict[str, object] = {"torch": torch}
        self._files: dict[str, str] = {}
        self._open: list[int] = []
        self._postponed: list[Callable[[], None]] = []

    def expression(self, value: object) -> str:
        if self._open:
            return self._write(value, None)
        saved = {key: held.copy() for key, held in vars(self).items() if isinstance(held, list | dict)}
        try:
            source = self._write(value, None)
            while self._postponed:
                self._postponed.pop(0)()
        except (NotCapturable, _Cycle, RecursionError) as error:
            vars(self).update(saved)  # A failure leaves no half-written definitions behind.
            if loaded := self._by_name(value, sources.user_namespaces()):
                return loaded
            cycle = NotCapturable(f"{_describe(value)}: it contains itself or is nested too deeply")
            raise (error if isinstance(error, NotCapturable) else cycle) from None
        return source

    def declare(self, value: object, name: str | None, source: str) -> str:
        name = name or self._claim(re.sub(r"\W", "_", type(value).__name__.lower()), id(value))
        return self._define(value, name, f"{name} = {source}")

    def statement(self, template: str, *values: object) -> None:
        """Add a line that fills in the object `values[0]`, next to its declaration where the order allows."""

        def add() -> None:
            line = template.format(*(self._write(value, None) for value in values))
            if re.match(rf"{self._write(values[0], None)} = ", self.definitions[-1]):
                line = f"{self.definitions.pop()}\n{line}"
            self.definitions.append(line)

        self._eventually(add)

    def _eventually(self, action: Callable[[], None]) -> None:
        try:
            action()
        except _Cycle:
            self._postponed.append(action)

    def _claim(self, wanted: str, owner: Hashable, avoid: Iterable[str] = ()) -> str:
        name, count = wanted, 1
        while self._owners.get(name, owner) != owner or (name != wanted and name in avoid):
            count += 1
            name = f"{wanted}_{count}"
        self._owners[name] = owner
        return name

    def _define(self, value: object, name: str, block: str) -> str:
        self._names[id(value)] = (name, value)
        self.definitions.append(block)
        return name

    def _import(self, line: str) -> None:
        if line not in self.imports:
            self.imports.append(line)

    def _write(self, value: Any, name: str | None) -> str:
        """An expression for `value`. If it needs a definition, that takes `name`, which is already claimed."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        with contextlib.suppress(TypeError):
            return literal(value)
        if id(value) in self._open:
            raise _Cycle
        self._open.append(id(value))
        try:
            return self._dispatch(value, name)
        finally:
            self._open.pop()

    def _dispatch(self, value: Any, name: str | None) -> str:
        if isinstance(value, Segment):
            name = name or self._claim(value.__name__, id(value))
            return self._define(value, name, value.source(name, self.expression, rendering.call))
        if isinstance(value, Standalone):
            factory = self._claim(value.factory.__name__, id(value.factory))
            self._define(value.factory, factory, "\n".join(function_source(value.factory)))
            made = f"{factory}({', '.join(map(self.expression, value.arguments))})"
            return self.declare(value, name or self._claim(f"run_{factory}", id(value)), made)
        if isinstance(value, ModuleType) and value.__name__.startswith("torch.ops"):
            return value.__name__
        if isinstance(value, ModuleType):
            return self._module(value.__name__) if sources.is_installed(value.__name__) else self._file(vars(value))
        if path := modules.installed_path(value):
            self._register_operator(path[1].split("."))
            return path[1] if path[0] == "builtins" else f"{self._module(path[0])}.{path[1]}"
        if (source := modules.inline_source(self, value)) is not None:
            return source
        try:
            if sources.is_user_function(value):
                return self._function(value, name)
            if isinstance(value, type):
                return self._class(value)
            if sources.is_installed(type(value).__module__) and sources.unwrapped(value):
                raise NotCapturable(f"{_describe(value)}: it is a wrapper that is not at the top level of a file")
            return modules.define_instance(self, value, name)
        except NotCapturable:
            if id(value) in self._names or (source := self._opaque(value, name)) is None:
                raise
            return source

    def _module(self, dotted: str) -> str:
        root = dotted.partition(".")[0]
        if self._claim(root, id(sys.modules[root])) != root:
            alias = self._claim(dotted.replace(".", "_"), id(sys.modules[dotted]))
            self._import(f"import {dotted} as {alias}")
            return alias
        if not _LOADED_WITH_TORCH.fullmatch(dotted):
            self._import(f"import {dotted}")
        return dotted

    def _bind(self, wanted: str, holder: object, value: Any, late: bool, avoid: set[str]) -> str:
        """Give `value` a top-level name, `wanted` if that is free."""
        # Equal constants in two closures are two variables: either may be rebound.
        constant = isinstance(value, int | float | str | tuple | None)
        name = self._claim(wanted, (id(holder), wanted) if constant else id(value), avoid)
        if late:
            self._eventually(lambda: self._assign(name, value))
        else:
            self._assign(name, value)
        return name

    def _assign(self, name: str, value: Any) -> None:
        if name in self._assigned:
            return
        if line := modules.import_line(name, value):
            self._import(line)
        elif (source := self._write(value, name)) != name:
            self.definitions.append(f"{name} = {source}")
            if isinstance(value, list | dict | set):
                self._names[id(value)] = (name, value)
        self._assigned[name] = value

    def _function(self, function: Any, name: str | None) -> str:
        source = Source(function.__code__.co_filename, function.__globals__, _describe(function))
        node = source.function(function.__code__)
        if "__class__" in function.__code__.co_freevars:
            raise NotCapturable(f"{_describe(function)}: it uses super() and is apart from its class")
        if not isinstance(node, ast.Lambda):
            name = name or self._claim(node.name, id(function))
            source.rename(node, name)
        scope = sources.visible(function.__globals__, [function])
        # Decorators are dropped: this is the function they were given, and their wrappers are captured apart.
        text = self._link(source, node, scope, [*sources.defaults(node, function)], decorated=False)
        if not isinstance(node, ast.Lambda) and name:
            return self._define(function, name, text)
        text = f"({text})" if "\n" in text else text
        return self.declare(function, name, text) if name else text

    def _class(self, cls: Any) -> str:
        name, methods = self._claim(cls.__name__, id(cls)), sources.methods(cls)
        if cls.__bases__ == (tuple,) and hasattr(cls, "_fields") and not cls.__annotations__:
            defaults = f", defaults={self.expression([*cls._field_defaults.values()])}" if cls._field_defaults else ""
            call = f"{self._module('collections')}.namedtuple({cls.__name__!r}, {cls._fields}{defaults})"
            return self.declare(cls, name, call)
        namespace = methods[0].__globals__ if methods else getattr(sys.modules.get(cls.__module__), "__dict__", {})
        filename = methods[0].__code__.co_filename if methods else namespace.get("__file__") or "any file"
        source = Source(filename, namespace, _describe(cls))
        node, scope = source.class_(cls), sources.visible(namespace, methods)
        source.rename(node, name)
        # The function that ran the class statement has returned; what it supplied is read back from the class.
        known = [pair for method in methods for pair in sources.defaults(source.function(method.__code__), method)]
        held = [*zip(node.bases, cls.__bases__, strict=False), *sources.attributes(node, cls)]
        live = [] if issubclass(cls, enum.Enum) else [pair for pair in held if sources.is_stale(*pair, scope)]
        return self._define(cls, name, self._link(source, node, scope, known + live, decorated=True))

    def _link(self, source: Source, node: Any, scope: _Scope, known: list[tuple[Any, Any]], decorated: bool) -> str:
        """The text of `node` with all that it takes from outside captured. `known` are parts already evaluated."""
        text = ast.unparse(node)
        avoid = set(re.findall(r"\w+", text))
        sources.require_installed_imports(node)
        skipped = [part for part, _ in known] + ([] if decorated else getattr(node, "decorator_list", []))
        ignored = {child for part in skipped for child in ast.walk(part)}
        for part, value in known:
            if isinstance(part, ast.Name):
                source.replace(part, self._bind(part.id, part, value, False, avoid))
            elif not sources.spells(part, value):
                source.replace(part, self.expression(value))
        uses = [use for use in sources.free_uses(node) if use.node not in ignored]
        quoted = {use.annotation for use in uses if use.annotation and not modules.is_importable(use.node, scope)}
        for annotation in quoted:
            source.replace(annotation, repr(ast.unparse(annotation)))
        parents = {child.value: child for child in ast.walk(node) if isinstance(child, ast.Attribute)}
        for used, late, _ in (use for use in uses if use.annotation not in quoted):
            if not isinstance(used, ast.Name):
                names = [self._bind(n, *scope[n], True, avoid) if n in scope else n for n in used.names]
                source.replace(used, f"global {', '.join(names)}")
            elif used.id in scope and used.id != "__class__":
                part, wanted, holder, value = self._follow(used, scope, parents)
                if (name := self._bind(wanted, holder, value, late, avoid)) != used.id or part is not used:
                    source.replace(part, name)
            elif not late and not hasattr(builtins, used.id):
                raise NotCapturable(f"{getattr(node, 'name', text)}: `{used.id}` was a local name and is gone")
        return source.text(node, decorated)

    def _follow(self, node: ast.Name, scope: _Scope, parents: dict[Any, ast.Attribute]) -> tuple[Any, str, object, Any]:
        """What to capture for a name: `helpers.f` is `f` alone when the script cannot import `helpers`."""
        part: ast.expr = node
        wanted, (holder, value) = node.id, scope[node.id]
        while isinstance(value, ModuleType) and not sources.is_installed(value.__name__) and part in parents:
            if parents[part].attr not in vars(value):
                break
            part = parents[part]
            wanted, holder, value = part.attr, vars(value), vars(value)[part.attr]
        if isinstance(value, ModuleType):
            path, link = [value.__name__], part
            while link in parents:
                link = parents[link]
                path.append(link.attr)
                if getattr(sys.modules.get(dotted := ".".join(path)), "__spec__", None):
                    self._module(dotted)
            if value.__name__.partition(".")[0] == "torch":
                self._register_operator(".".join(path).split(".")[1:])
        return part, wanted, holder, value

    def _register_operator(self, path: list[str]) -> None:
        """`torch.ops.library.name` exists only once the custom op behind it has been defined."""
        if path[:1] == ["ops"] and (operator := sources.custom_operator("::".join(path[1:3]))):
            self._eventually(lambda: self._assign(self._claim(path[2], id(operator)), operator))

    def _opaque(self, value: object, name: str | None) -> str | None:
        """Load an object from the file that holds it, or repeat the statements that made it."""
        layers = sources.unwrapped(value)
        inner = layers[-1] if layers and sources.is_user_function(layers[-1]) else None
        loaded = self._by_name(value, ([inner.__globals__] if inner else []) + sources.user_namespaces())
        if loaded or inner is None:
            return loaded
        source = Source(inner.__code__.co_filename, inner.__globals__, _describe(value))
        symbol, nodes = sources.making(source, value, inner, len(layers))
        if not nodes:
            return None
        name, scope = name or self._claim(symbol, id(value)), sources.visible(inner.__globals__, [inner])
        made: Any = nodes[0]
        if isinstance(made, ast.Assign):
            self.declare(value, name, self._link(source, made.value, scope, [], decorated=True))
        else:
            source.rename(made, name)
            self._define(value, name, self._link(source, made, scope, [], decorated=True))
        for node in nodes[1:]:
            if isinstance(node, ast.FunctionDef):
                source.rename(node, self._claim(node.name, node))
            self.definitions.append(self._link(source, node, scope, [], decorated=True))
        return name

    def _by_name(self, value: object, namespaces: list[dict[str, Any]]) -> str | None:
        homes = ((home, key) for home in namespaces for key, item in home.items() if item is value)
        return next((f"{self._file(home)}.{key}" for home, key in homes if sources.is_loadable(home)), None)

    def _file(self, namespace: dict[str, Any]) -> str:
        if not sources.is_loadable(namespace):
            raise NotCapturable(f"module {namespace['__name__']}: it has no file that loads without running opparity")
        file, dotted = Path(namespace["__file__"]).absolute(), namespace["__name__"]
        if str(file) not in self._files:
            name = self._files[str(file)] = self._claim("user_module", file)
            self.definitions.append(modules.load_file(file, dotted, name))
        return self._files[str(file)]


def _describe(value: object) -> str:
    return str(getattr(value, "__qualname__", f"a {type(value).__qualname__} object"))


def load_symbol_source(path: Path, symbol: str) -> str:
    """Lines that bind `subject` to `symbol` from a file, which sees its siblings and is not `__main__`."""
    lookup = modules.member("subject", symbol)
    # The file's own name could be that of a module already loaded, such as random.py.
    return f"{modules.load_file(path.absolute(), '_subject_file', 'subject')}\nsubject = {lookup}"
