"""The `opparity` command. Nothing here imports torch until a command runs."""

import signal
import sys
import traceback
from typing import Annotated

import typer

import opparity
from opparity._cli import check, diff, goldens, known, listing, locate, profile, report, sensitivity
from opparity._core.errors import UsageError

app = typer.Typer(
    help="Does this kernel, device, compiler or exporter compute what PyTorch computes?",
    epilog="Exit status: 0 passed, 1 findings, 2 wrong usage or unreadable input, 3 nothing judged or opparity failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"opparity {opparity.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(check.check)
app.command()(locate.locate)
app.command()(sensitivity.sensitivity)
app.command()(profile.profile)
app.command()(goldens.record)
app.command()(goldens.replay)
app.command()(report.report)
app.command()(diff.diff)
app.command()(known.known)
app.command()(listing.ops)
app.command()(listing.targets)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app(prog_name="opparity")
    except UsageError as error:
        print(f"opparity: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        print("opparity: this is a fault in opparity itself.", file=sys.stderr)
        sys.exit(3)
