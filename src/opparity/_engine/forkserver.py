"""Starts the process that workers are forked from."""

import multiprocessing
import multiprocessing.forkserver


def start() -> None:
    """Call this before importing torch, so that the server imports it at the same time."""
    multiprocessing.get_context("forkserver").set_forkserver_preload(["opparity._engine.preload"])
    multiprocessing.forkserver.ensure_running()
