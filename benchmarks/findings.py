"""Runs the published repros, each in a process of its own, and says which still fail. Names select by prefix."""

import subprocess
import sys
from pathlib import Path

REPROS = Path(__file__).parents[1] / "docs" / "findings"


def verdict(path):
    try:
        done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=600)
    except subprocess.TimeoutExpired:
        return "fails", "it hangs"
    last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:100]
    if last.startswith("ModuleNotFoundError") or "with CUDA enabled" in last or "no NVIDIA driver" in last:
        return "skipped", last
    return ("fails", last) if done.returncode else ("passes", "")


def main(prefixes):
    paths = [path for path in sorted(REPROS.glob("*.py")) if path.name.startswith(tuple(prefixes) or "")]
    failing = 0
    for path in paths:
        outcome, detail = verdict(path)
        failing += outcome == "fails"
        print(f"{outcome:8}{path.name}  {detail}", flush=True)
    print(f"{failing} of {len(paths)} still fail")


if __name__ == "__main__":
    main(sys.argv[1:])
