"""A device whose tensors wrap another library's arrays and call themselves meta tensors. The arrays are the CPU's.

Importing it enters a mode for the life of the process, so tests use this only in subprocesses.
`FAULTS` maps an overload to the function that runs in its place.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

FAULTS = {}
_setup_privateuseone_for_python_backend("wrapped")


class Wrapped(torch.Tensor):
    def __new__(cls, inner):
        own = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device="meta"
        )
        own.inner = inner
        return own

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        given = {id(leaf.inner): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        leaves = kwargs.get("device") == torch.device("cpu")
        result = FAULTS.get(op, op)(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if leaves:
            return result
        return tree_map_only(torch.Tensor, lambda inner: given[id(inner)] if id(inner) in given else cls(inner), result)


class _Entrance(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and str(args[-1]).startswith("wrapped"):
            return args[0] if isinstance(args[0], Wrapped) else Wrapped(args[0].clone())
        return function(*args, **(kwargs or {}))


_Entrance().__enter__()
