"""A lock on an open file or folder, which the system releases however the process ends."""

from typing import Any


def lock(handle: Any, wait: bool = False) -> None:
    """Raises BlockingIOError if another process has it, and OSError if the file system has no locks."""
    import portalocker

    try:
        portalocker.lock(handle, portalocker.LOCK_EX if wait else portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked as error:
        raise BlockingIOError from error
    except portalocker.LockException as error:
        raise error.__cause__ if isinstance(error.__cause__, OSError) else OSError(0, str(error)) from None
