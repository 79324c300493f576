"""`opparity profile`."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TextIO

from typer import Argument, Option

from opparity._cli import options
from opparity._core.errors import UsageError, member
from opparity._profile import steps
from opparity._profile.rows import Row
from opparity._profile.totals import By
from opparity._profile.views import comparison, pyprof, table
from opparity._report.json import VERSION

if TYPE_CHECKING:
    from opparity._profile.views.roofline import Peaks


class _Run(NamedTuple):
    rows: list[Row]
    wall_ns: int | None = None
    """Set for a script, which ran on this machine."""
    failure: str | None = None
    notes: Sequence[str] = ()
    skipped: bool = False

    @property
    def recorded_ns(self) -> int | None:
        """The time that the rows lie in, which is not known once steps are left out."""
        return None if self.skipped else self.wall_ns


def profile(
    subject: Annotated[Path, Argument(metavar="SCRIPT.py | TRACE", help="A script to run, or a saved trace.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="The script's arguments.")] = None,
    by: Annotated[
        str | None, Option(metavar="ROW", help="op (the default), call, module, tree, class, phase or kernel.")
    ] = None,
    depth: Annotated[int | None, Option(metavar="N", min=1, help="Roll modules up to this depth.")] = None,
    rows: Annotated[int | None, Option(metavar="N", min=1, help="Show only the first rows.")] = None,
    skip: Annotated[int, Option(metavar="N", min=0, help="Leave out this many warm-up steps.")] = 0,
    against: Annotated[
        Path | None, Option(metavar="SCRIPT.py | TRACE", help="Compare with this earlier script or trace.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV and nothing else on stdout.")] = False,
    columns: Annotated[
        list[str] | None, Option("-c", metavar="idx,dir,op,...", help="List each kernel with these PyProf columns.")
    ] = None,
    width: Annotated[int | None, Option("-w", metavar="WIDTH", min=1, help="Shorten names to fit this width.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page with a roofline.")] = None,
    peak_tflops: Annotated[float | None, Option(metavar="X", help="The roofline's peak, in TFLOP/s.")] = None,
    peak_gbps: Annotated[float | None, Option(metavar="X", help="The roofline's memory bandwidth, in GB/s.")] = None,
    nvtx: Annotated[bool, Option("--nvtx", help="Only run the script with NVTX ranges, for use under nsys.")] = False,
) -> None:
    """Time, FLOPs and bytes of each operator, in a script or in a torch.profiler or Nsight Systems trace."""
    subject, is_script = subject.expanduser(), subject.suffix.lower() == ".py"
    grouping = member(By, by or "op", "grouping")
    listed = None if columns is None else pyprof.chosen(options.listed(columns) or ())
    _exclusive({"--json": as_json, "--csv": as_csv, "-w": width})
    _exclusive({"-c": listed, "--by": by})
    _exclusive({"-c": listed, "--json": as_json})
    _exclusive({"--nvtx": nvtx, "options for the table or the page": any((by, as_json, as_csv, listed, width, html))})
    _verify_subject(subject, is_script, needs_script=bool(nvtx or arguments))
    _exclusive({"--against": against, "-c, --csv, --html, --depth or --nvtx": any((listed, as_csv, html, depth, nvtx))})
    if depth and grouping not in (By.MODULE, By.TREE):
        raise UsageError("--depth goes with --by module or --by tree.")
    if earlier := against and against.expanduser().absolute():
        comparison.grouping(grouping)
        _verify_subject(earlier, True, False)
    _verify_page(html, subject, {"--peak-tflops": peak_tflops, "--peak-gbps": peak_gbps})

    if nvtx:
        _conclude(subject, _annotated(subject, arguments or ()))
        return
    # The script may change the working directory.
    page = html and html.expanduser().absolute()
    with options.own_stdout() if as_json or as_csv else contextlib.nullcontext(sys.stdout) as stdout:
        subject, view = subject.absolute() if earlier else subject, table.View(grouping, depth, rows)
        before = earlier and _run_of(earlier, arguments or (), skip)
        _conclude(earlier or subject, before.failure if before else None)
        run = _run_of(subject, arguments or (), skip)
        if page and run.rows:
            _write_page(page, subject.name, run, _peaks(run, peak_tflops, peak_gbps))
        if before and as_json:
            options.print_json({"version": VERSION} | comparison.as_json(run.rows, before.rows, grouping, rows), stdout)
        elif before:
            print(
                comparison.render(run.rows, before.rows, grouping, width or _terminal_width(stdout), rows), file=stdout
            )
        elif run.rows or not run.failure:
            _print(run, view, listed, as_json, as_csv, width or _terminal_width(stdout), stdout)
    _conclude(subject, run.failure)


def _exclusive(given: dict[str, object]) -> None:
    if len(names := [name for name, value in given.items() if value]) > 1:
        raise UsageError(f"{names[0]} does not go with {names[1]}.")


def _verify_subject(path: Path, is_script: bool, needs_script: bool) -> None:
    if path.is_dir() or not path.exists():
        raise UsageError(f"{path} is a folder. Name a file in it." if path.is_dir() else f"There is no file {path}.")
    if needs_script and not is_script:
        raise UsageError(f"--nvtx and further arguments are for a .py script, and {path} is not one.")


def _verify_page(page: Path | None, subject: Path, peaks: dict[str, float | None]) -> None:
    """Before the run, so that it is not wasted."""
    for name, peak in peaks.items():
        if peak is not None and not 1e-9 <= peak <= 1e12:
            raise UsageError(f"{name} must be a positive number in that unit, not {peak:g}.")
        if peak is not None and page is None:
            raise UsageError(f"{name} is for the roofline. Add --html FILE.")
    if page is None:
        return
    page = page.expanduser()
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        raise UsageError(f"--html {page} cannot be written. Name a file in a folder that exists.")
    if page.exists() and page.samefile(subject):
        raise UsageError(f"--html would overwrite {subject}.")


def _annotated(path: Path, arguments: Sequence[str]) -> str | None:
    from opparity._profile import script
    from opparity._profile.live.annotation import annotate

    with annotate():
        return script.run(path, arguments)


def _run_of(path: Path, arguments: Sequence[str], skip: int) -> _Run:
    run = _recorded(path, arguments) if path.suffix.lower() == ".py" else _saved(path)
    return run._replace(rows=steps.after_warm_up(run.rows, skip), skipped=True) if skip and not run.failure else run


def _recorded(path: Path, arguments: Sequence[str]) -> _Run:
    from opparity._profile import script
    from opparity._profile.live.recording import record

    rows: list[Row] = []
    with record(rows) as recorder:
        failure = script.run(path, arguments)
        return _Run(rows, recorder.elapsed_ns, failure)


def _saved(path: Path) -> _Run:
    from opparity._profile import traces

    notes: list[str] = []
    return _Run(traces.read(path, notes.append), notes=notes)


def _peaks(run: _Run, tflops: float | None, gbps: float | None) -> "Peaks":
    from opparity._profile.views.roofline import Peaks

    compute, memory = tflops and tflops * 1e12, gbps and gbps * 1e9
    if run.wall_ns is None or (compute and memory) or any(row.untimed for row in run.rows):
        return Peaks(compute, memory, "as given")
    from opparity._profile.live import peaks

    device, dtype = peaks.setting(run.rows)
    origin = f"{'one as given and one ' * bool(compute or memory)}measured on this machine ({device}, {dtype})"
    return Peaks(compute or peaks.flops_per_s(device, dtype), memory or peaks.bytes_per_s(device), origin)


def _write_page(path: Path, title: str, run: _Run, peaks: "Peaks") -> None:
    from opparity._profile.views import page

    try:
        path.write_text(page.render(title, run.rows, peaks, run.recorded_ns), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"--html {path} cannot be written: {error.strerror}.") from None


def _print(
    run: _Run,
    view: table.View,
    listed: list[str] | None,
    as_json: bool,
    as_csv: bool,
    width: int | None,
    stdout: TextIO,
) -> None:
    from opparity._profile.views import records

    if as_json:
        options.print_json({"version": VERSION} | records.as_json(run.rows, view, run.recorded_ns, run.notes), stdout)
    elif listed:
        print(pyprof.render(run.rows, listed, as_csv, width), file=stdout)
    else:
        text = (
            records.as_csv(run.rows, view)
            if as_csv
            else table.render(run.rows, view, width, run.recorded_ns, run.notes)
        )
        print(text, file=stdout)


def _terminal_width(stream: TextIO) -> int | None:
    return shutil.get_terminal_size().columns if stream.isatty() else None


def _conclude(script: Path, failure: str | None) -> None:
    if failure:
        raise UsageError(f"{script} {failure}.")
