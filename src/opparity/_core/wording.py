"""The former home of these."""

from opparity._core.text import abridged as abridged
from opparity._core.text import plural as plural
