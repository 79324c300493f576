"""A second device, registered from Python: real strides and autograd, with the CPU's kernels behind them.

Registration lasts for the life of the process, so tests use this only in subprocesses.
`KERNELS` maps an ATen name to `kernel(op, *args, **kwargs)` on CPU tensors, which is how faults are planted.
"""

import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

KERNELS = {}
LENIENT = set()
"""Operators that do not notice an operand on another device."""
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_META = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_COPIES = {"copy_", "_copy_from", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
_memory = weakref.WeakKeyDictionary()


class _Module(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("toy", _Module())


def host(tensor):
    """A CPU tensor on the same memory."""
    if tensor.device.type != "toy":
        return tensor
    view = torch.empty(0, dtype=tensor.dtype).set_(
        _memory[tensor.untyped_storage()], tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def _adopt(tensor, into=None):
    """A device tensor on a CPU tensor's memory. The meta kernel sets sizes without allocating."""
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    storage, length = into.untyped_storage(), tensor.untyped_storage().nbytes() // tensor.element_size()
    _memory[storage] = tensor.untyped_storage()
    place = aten.set_.source_Storage_storage_offset
    place.redispatch(_META, into, storage, 0, (length,), (1,))
    place.redispatch(_META, into, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return into


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    if name in _VIEWS:
        return op.redispatch(_CPU, *args, **kwargs)
    if name == "_copy_from":
        _copy(*args[1::-1])
        return args[1]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name not in _COPIES | LENIENT and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError("Expected all tensors to be on the same device, but found toy and cpu")
    twins = {id(tensor): host(tensor) for tensor in tensors}

    def to_cpu(value):
        if isinstance(value, torch.Tensor):
            return twins[id(value)]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    args, kwargs = tree_map(to_cpu, (args, kwargs))
    result = KERNELS[name](op, *args, **kwargs) if name in KERNELS else op(*args, **kwargs)
    for tensor in tensors:
        if tensor.shape != twins[id(tensor)].shape:
            _adopt(twins[id(tensor)], into=tensor)
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors}
    return tree_map_only(torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else _adopt(t), result)


def _copy(target, source):
    KERNELS.get("copy_", lambda op, *args: op(*args))(aten.copy_.default, host(target), host(source))


def _register():
    """Every operator with a CPU kernel runs whole, so that a fault sees the call as it was made."""
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    whole = {"aten::convolution", "aten::convolution_backward", "aten::_copy_from"}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (name in whole or has_kernel(name, "CPU")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not has_kernel(name, "CompositeImplicitAutograd"):
                library.impl(op, lambda *args, _op=op, **kwargs: _run(_op, *args, **kwargs), "PrivateUse1")
    for lazy_bit in ("Conjugate", "Negative"):
        library.impl("_copy_from", torch.library.fallthrough_kernel, lazy_bit)
    return library


_library = _register()
