"""The flags that every checking command takes, and the settings file beneath them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from opparity._cli import options
from opparity._core.config import loading
from opparity._core.settings import Settings, seconds


@dataclass(frozen=True)
class Common:
    keywords: dict[str, Any]
    """Only those that were given."""
    typed_imports: tuple[str, ...] = ()
    config: Path | None = None
    no_config: bool = False
    fail_on_stale: bool | None = None

    @functools.cached_property
    def file(self) -> loading.Config:
        """Read on first use, so that a command that needs no settings is not stopped by a broken file."""
        return loading.choose(self.config, self.no_config)

    @property
    def imports(self) -> tuple[str, ...]:
        return self.file.imports(self.typed_imports)

    def timeout(self, typed: str | None) -> float:
        return self.file.timeout if typed is None else seconds(typed, "--timeout")

    def settings(self, **own: Any) -> Settings:
        """`own` are the settings for which the command has flags of its own. The file fills in those that are None."""
        return self.file.settings(self.keywords, self.fail_on_stale, **own)


def _common(
    target: Annotated[
        str | None, Option(metavar="T", help="Where the subject runs, by default eager. `opparity targets` lists them.")
    ] = None,
    target_options: Annotated[
        list[str] | None, Option("--target-option", metavar="KEY=VALUE", help="An option of the target.")
    ] = None,
    device: Annotated[str | None, Option(metavar="D", help="The subject's device. References run on the CPU.")] = None,
    oracle_device: Annotated[
        str | None, Option(metavar="D", help="A device with float64 that takes over the judge's products.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="S", help="The same seed gives the same cases and findings.")] = None,
    precision: Annotated[str | None, Option(metavar="P", help="Allow tf32, float16, bfloat16 or a float8.")] = None,
    rtol: Annotated[float | None, Option(metavar="R", help="Replace the envelope with a relative tolerance.")] = None,
    atol: Annotated[float | None, Option(metavar="A", help="Replace the envelope with an absolute tolerance.")] = None,
    budget: Annotated[
        float | None, Option(metavar="E", help="Replace the envelope with a relative L2 error, for a lossy subject.")
    ] = None,
    fail_on: Annotated[
        str | None,
        Option(
            metavar="S",
            help="The mildest severity that fails the run: open, imprecise (the default), edge or wrong. "
            "`open` also makes findings of results that PyTorch leaves open.",
        ),
    ] = None,
    engines: Annotated[
        bool | None, Option("--engines/--no-engines", help="Use oneDNN and cuDNN (the default), or switch them off.")
    ] = None,
    imports: options.Imports = None,
    config: options.ConfigFile = None,
    no_config: options.NoConfig = False,
    fail_on_stale: Annotated[
        bool | None, Option("--fail-on-stale/--no-fail-on-stale", help="Fail if a known failure now passes.")
    ] = None,
) -> Common:
    keywords: dict[str, Any] = {"target": target, "target_options": options.key_values(target_options) or None}
    keywords |= {"device": device, "seed": seed, "precision": precision, "rtol": rtol, "atol": atol}
    keywords |= {"budget": budget, "fail_on": fail_on, "engines": engines, "oracle_device": oracle_device}
    return Common(
        {name: value for name, value in keywords.items() if value is not None},
        tuple(imports or ()),
        config,
        no_config,
        fail_on_stale,
    )


def with_common_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the common flags in place of the command's keyword parameter `common`."""
    flags = inspect.signature(_common).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "common"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        common = _common(**{name: given.pop(name) for name in flags})
        command(**given, common=common)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *flags.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
