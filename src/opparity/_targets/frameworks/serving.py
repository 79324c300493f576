"""Makes calls in a framework. It is also the script of another interpreter, so it needs only Python 3.8 and NumPy."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any


def mapped(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value).__module__.endswith("return_types"):
        value = (value.values, value.indices)
    if isinstance(value, (tuple, list)):
        return [mapped(item, change) for item in value]
    return change(value) if hasattr(value, "dtype") and hasattr(value, "shape") else value


def outputs_of(function: Any, arrays: Any, taking: Any, wanted: Any) -> Any:
    """The function of just the arrays at the positions `taking`, with a list of the `wanted` outputs as its result."""

    def partial(*own: Any) -> Any:
        given, outputs = {position: own[n] for n, position in enumerate(taking)}, []  # type: ignore[var-annotated]
        mapped(function(*[given.get(n, array) for n, array in enumerate(arrays)]), outputs.append)
        return [outputs[n] for n in wanted]

    return partial


def packed(values: Any, dtype: str) -> tuple[bytes, str, tuple[int, ...], str]:
    """An array as plain values, since NumPy's own pickles do not cross its major versions."""
    return values.tobytes(), values.dtype.str, values.shape, dtype


class Runtime:
    def __init__(self, prelude: str) -> None:
        self.names: dict[str, Any] = {}
        exec(prelude, self.names)

    def answer(self, request: dict[str, Any], function: Any = None) -> Any:
        """The call's result, or with `cotangents` its gradients. The `source` defines `fn`, perhaps from `subject`."""
        names = {**self.names, "subject": function}
        exec(request["source"], names)

        def unpacked(parts: Any) -> Any:
            return names["to_array"](names["np"].frombuffer(parts[0], parts[1]).reshape(parts[2]).copy(), parts[3])

        def work() -> Any:
            arrays = [unpacked(parts) for parts in request["arrays"]]
            if "cotangents" in request:
                taking, cotangents = request["taking"], request["cotangents"]
                partial = outputs_of(names["fn"], arrays, taking, list(cotangents))
                result = names["gradients"](partial, [arrays[n] for n in taking], [*map(unpacked, cotangents.values())])
            else:
                result = names["fn"](*arrays)
            return mapped(result, lambda array: packed(*names["to_numpy"](array)))

        return names["run"](work, request["seed"], request["wide"])


def main() -> None:
    """Answers the requests of the process that started it, whose pipes are its standard input and output."""
    answers, runtime = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            runtime = runtime or Runtime(request["prelude"])
            answer = pickle.dumps((None, runtime.answer(request)), 4)
        except Exception as error:
            answer = pickle.dumps((type(error).__name__, str(error)), 4)
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    main()
