"""Starts the process that workers are forked from."""

import atexit
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os


def start() -> None:
    """Call this before importing torch, so that the server imports it at the same time."""
    _start_quiet_tracker()
    multiprocessing.get_context("forkserver").set_forkserver_preload(["opparity._pipeline.preload"])
    multiprocessing.forkserver.ensure_running()


def start_for_command() -> None:
    """In a process that is ours alone. Collections over torch's modules would slow both its start and its exit."""
    start()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _start_quiet_tracker() -> None:
    """Workers are killed and not asked to leave, so the locks that a compiler made are the tracker's to remove."""
    before = os.environ.get("PYTHONWARNINGS")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    try:
        multiprocessing.resource_tracker.ensure_running()
    finally:
        del os.environ["PYTHONWARNINGS"]
        os.environ.update({} if before is None else {"PYTHONWARNINGS": before})
