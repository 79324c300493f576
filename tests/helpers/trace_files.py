"""Small traces in the formats of torch.profiler and Nsight Systems."""

import contextlib
import sqlite3

_LAUNCHED = "start, end, deviceId, streamId, correlationId, globalPid"
_TABLES = {
    "StringIds": "id, value",
    "NVTX_EVENTS": "start, end, eventType, text, textId, globalTid",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{_LAUNCHED}, demangledName, gridX, gridY, gridZ, blockX, blockY, blockZ",
}


def event(category, name, start, duration, tid=1, **details):
    details = {key.replace("_", " "): value for key, value in details.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 7,
        "tid": tid,
        "ts": start,
        "dur": duration,
        "args": details,
    }


def launch(kernel, start, duration, correlation, tid=1, category="kernel"):
    """The runtime call, and what it starts on the device some time later."""
    details = {"device": 0, "stream": 3, "grid": [2, 1, 1], "block": [64, 1, 1], "correlation": correlation}
    return [
        event("cuda_runtime", "cudaLaunchKernel", start, 0.5, tid, correlation=correlation),
        event(category, kernel, start + 1000, duration, 3, **details),
    ]


def write_export(path, ranges, kernels):
    """Ranges are (process, start, end, text). Kernels are (process, launch time or None, correlation, ns, name)."""
    strings = {}

    def registered(text):
        return strings.setdefault(text, len(strings) + 1)

    def thread(process):
        return 1 << 48 | process << 24 | 5

    rows = {
        # The nvtx package registers its strings, and PyTorch passes its own as text.
        "NVTX_EVENTS": [
            (start, end, 59, *((None, registered(text)) if text.startswith("{") else (text, None)), thread(process))
            for process, start, end, text in ranges
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME": [(at, at + 1, thread(p), c) for p, at, c, _, _ in kernels if at is not None],
        "CUPTI_ACTIVITY_KIND_KERNEL": [
            (10**9 + c, 10**9 + c + ns, 0, 3, c, thread(p) - 5, registered(name), 2, 1, 1, 64, 1, 1)
            for p, _, c, ns, name in kernels
        ],
    }
    rows["StringIds"] = [(number, text) for text, number in strings.items()]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for table, columns in _TABLES.items():
            if rows[table] or table == "StringIds":
                database.execute(f"CREATE TABLE {table} ({columns})")
                database.executemany(f"INSERT INTO {table} VALUES (?{',?' * columns.count(',')})", rows[table])
    return path
