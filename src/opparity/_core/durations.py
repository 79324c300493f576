"""The former home of this."""

from opparity._core.settings import seconds as seconds
