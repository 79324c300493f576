"""The user's files, with the modules beside them that they import, for a machine that has none of them."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path


def pack(files: Iterable[Path], modules: Iterable[str] = ()) -> dict[Path, bytes]:
    """`modules` are looked for in the working folder. Whatever is not found is taken to be installed."""
    pending = [(file, file.parent) for file in files]
    pending += [(file, Path.cwd()) for name in modules for file in _files_of(name, Path.cwd())]
    bundle: dict[Path, bytes] = {}
    while pending:
        file, folder = pending.pop(0)
        if file not in bundle and file.is_file():
            bundle[file] = file.read_bytes()
            pending += [(found, folder) for name in _imported(bundle[file]) for found in _files_of(name, folder)]
    return bundle


def unpack(bundle: dict[Path, bytes], root: Path) -> None:
    for file, contents in bundle.items():
        under(root, file).parent.mkdir(parents=True, exist_ok=True)
        under(root, file).write_bytes(contents)


def under(root: Path | None, path: Path) -> Path:
    """Copies keep their whole path below the root, so removing the root from a script gives the original paths."""
    return path if root is None else root / path.relative_to(path.anchor)


def digests(bundle: dict[Path, bytes]) -> dict[str, str]:
    """By name alone, since a checkout lies elsewhere on each machine."""
    hashes: dict[str, hashlib._Hash] = {}
    for file, contents in bundle.items():
        hashes.setdefault(file.name, hashlib.sha256()).update(contents)
    return {name: value.hexdigest() for name, value in hashes.items()}


def _files_of(module: str, folder: Path) -> list[Path]:
    """A package goes whole, which covers its relative imports. Of a plain folder, only what is named."""
    first, _, rest = module.partition(".")
    if (folder / first / "__init__.py").is_file():
        return sorted((folder / first).rglob("*.py"))
    return [folder / f"{first}.py", *(_files_of(rest, folder / first) if rest and (folder / first).is_dir() else ())]


def _imported(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
