"""The former home of `FAILED`."""

from opparity._store.records import FAILED as FAILED
