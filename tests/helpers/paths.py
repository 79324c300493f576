"""Where the tests find the project's files."""

from pathlib import Path

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
DEVICES = HELPERS / "devices"
SAMPLES = ROOT / "tests" / "samples"
"""What earlier releases wrote. Never regenerate one: users have such files."""
