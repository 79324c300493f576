"""Guard zones on both sides of every tensor that a subject allocates. A repro holds the source of this class."""

from typing import Any

import torch

from opparity._cases.buffers import poisoned
from opparity._torch_private import DispatchMode, call_kernel


class Guards(DispatchMode):
    """Moves each new tensor into the middle of a larger, poisoned block. Its storage keeps its size and offset."""

    def __init__(self) -> None:
        super().__init__()
        self.zones: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(op).split(".")[1]
        tensors = [value for value in (*args, *kwargs.values()) if type(value) is torch.Tensor]
        if op.namespace != "aten" and tensors:
            with self:  # A custom operator allocates too.
                return call_kernel(op, tensors[0].device, args, kwargs)
        result = op(*args, **kwargs)
        allocates = name.removeprefix("new_").startswith(("empty", "zeros", "ones", "full", "clone", "_to_copy"))
        if not allocates or "out" in kwargs or type(result) is not torch.Tensor or result.layout != torch.strided:
            return result
        if result.device.type not in ("cpu", "cuda", "xpu") or result.is_quantized or not result.numel():
            return result
        storage = result.untyped_storage()
        width = min(storage.nbytes() // 512 * 512 + 4096, 2**20)
        poison = poisoned(width // result.itemsize, result.dtype).view(torch.uint8).to(result.device)
        block = torch.cat([poison, poison.new_empty(0).set_(storage), poison])
        what = f"a {str(result.dtype).removeprefix('torch.')}{list(result.shape)} tensor"
        self.zones += [(f"before the start of {what}", block[:width], poison)]
        self.zones += [(f"past the end of {what}", block[-width:], poison)]
        middle = block.untyped_storage()[width : width + storage.nbytes()]
        return result.set_(middle, result.storage_offset(), result.shape, result.stride())

    def damaged(self) -> str | None:
        """Where the first write outside a tensor was."""
        return next((where for where, zone, poison in self.zones if not zone.equal(poison)), None)
