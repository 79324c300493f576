"""What every HTML page shares: one file, escaped text, and a policy that allows its own style and script alone."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2
import msgspec

from opparity._core import text

MARK = '<meta name="generator" content="opparity">'


def render(package: str, *, styles: list[str], scripts: list[str], **values: Any) -> str:
    """Fills in the package's `page.html.jinja`, which extends `document.html.jinja`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, __package__)])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"amount": text.amount, "duration": text.duration, "share": text.share}
    environment.filters |= {"printable": text.printable, "printable_lines": text.printable_lines}
    # The standard library would write NaN, which a browser cannot parse.
    environment.policies["json.dumps_function"] = lambda value, **_: msgspec.json.encode(value).decode()
    style, script = (_joined(package, names) for names in (styles, scripts))
    policy = f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_digest(style)}"
    if script:
        policy += f"; script-src {_digest(script)}; require-trusted-types-for 'script'"
    template = environment.get_template("page.html.jinja")
    return template.render(values, mark=MARK, policy=policy, style=style, script=script)


def _joined(package: str, names: list[str]) -> str:
    return "".join(resources.files(package).joinpath(name).read_text(encoding="utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
