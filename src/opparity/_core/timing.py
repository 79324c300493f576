"""The former home of this."""

from opparity._core.measurements import Timing as Timing
