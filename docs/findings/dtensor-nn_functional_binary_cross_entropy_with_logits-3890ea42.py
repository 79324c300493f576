# nn.functional.binary_cross_entropy_with_logits on dtensor:2 (cpu, torch 2.13.0+cpu)
# result: got 0.778262, expected 0.623262, allowed error 2e-06; it comes from
# aten::binary_cross_entropy_with_logits
# only when: target is Shard(0)
import torch
import atexit
import copy
import dataclasses
import math
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard


def start_ranks(shape, device):
    """Each rank returns from here and runs the rest of the script. The first that fails ends it."""
    if 'REPRO_RANK' not in os.environ:
        os.environ['REPRO_FOLDER'], running = (tempfile.mkdtemp(), [])
        for rank in range(math.prod(shape)):
            os.environ['REPRO_RANK'] = str(rank)
            running.append(os.fork())
            if running[-1] == 0:
                break
        else:
            sys.exit(watch_ranks(running, Path(os.environ['REPRO_FOLDER'])))
        if torch.cuda.is_initialized():
            os.execv(sys.executable, sys.orig_argv)
    folder = Path(os.environ['REPRO_FOLDER'])
    mesh = join_mesh(int(os.environ['REPRO_RANK']), shape, device, str(folder / 'store'))

    def fail(*error):
        (folder / str(os.getpid())).write_text(''.join(traceback.format_exception(*error)))
        os._exit(1)
    sys.excepthook = fail
    atexit.register(lambda: (sys.stdout.flush(), os._exit(0)))
    return mesh


def run_sharded(fn, tensors, mesh, placements, gather, module=None):
    """Whole tensors in and out, DTensors in between. The state of `module` comes last in `placements`."""
    state = [*module.parameters(), *module.buffers()] if module is not None else []
    everything, spread = ([*tensors, *state], {})
    for tensor, where in zip(everything, placements, strict=True):
        if where is not None and tensor not in spread:
            spread[tensor] = to_dtensor(tensor, mesh, where, everything, gather)
    before = [(d.to_local().detach().clone(), (d.placements, d.requires_grad)) for d in spread.values()]
    result = fn(*[spread.get(tensor, tensor) for tensor in tensors])
    changed = [(d.placements, d.requires_grad) != traits or not is_same(d.to_local(), local) for d, (local, traits) in zip(spread.values(), before, strict=True)]
    dist.all_reduce((anywhere := torch.tensor(changed, dtype=torch.int32, device=mesh.device_type)))
    for (tensor, dtensor), written in zip(spread.items(), anywhere, strict=True):
        if written:
            write_back(tensor, gather(dtensor))
    originals = {id(dtensor): tensor for tensor, dtensor in spread.items()}
    return map_leaves(lambda leaf: originals[id(leaf)] if id(leaf) in originals else gather(leaf), result)


def to_agreed_whole(value):
    assert_agreement(from_all_ranks((value := to_whole(value))))
    return value


def join_mesh(rank, shape, device, store):
    torch.set_num_threads(1)
    os.environ['GLOO_SOCKET_IFNAME'] = os.environ['NCCL_SOCKET_IFNAME'] = 'lo0' if sys.platform == 'darwin' else 'lo'
    if device == 'cuda':
        torch.cuda.set_device(rank)
    size = math.prod(shape)
    backend = 'nccl' if device == 'cuda' else 'gloo'
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    return dist.init_device_mesh(device, shape, mesh_dim_names=('dp', 'tp')[-len(shape):])


def watch_ranks(running, folder):
    try:
        while running:
            pid, status = os.wait()
            running.remove(pid)
            if status:
                log = folder / str(pid)
                return log.read_text() if log.exists() else f'a rank ended with {os.waitstatus_to_exitcode(status)}'
        return None
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)


def map_leaves(change, value):
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item) for item in value]
        return type(value)(*items) if hasattr(value, '_fields') else type(value)(items)
    if isinstance(value, dict) or (dataclasses.is_dataclass(value) and (not isinstance(value, type))):
        value = copy.copy(value)
        fields = value if isinstance(value, dict) else vars(value)
        for key in list(fields):
            fields[key] = map_leaves(change, fields[key])
        return value
    return change(value)


def to_dtensor(tensor, mesh, placements, company, gather):
    """A leaf that hands its gradient on to `tensor`."""
    local = tensor.detach().to(mesh.device_type)
    for axis, placement in enumerate(placements):
        if (dim := getattr(placement, 'dim', None)) is not None:
            step = -(-local.shape[dim] // mesh.size(axis))
            start = step * mesh.get_local_rank(axis)
            local = local[(slice(None),) * dim + (slice(start, start + step),)]
    dense = torch.empty_like(tensor, device='meta')
    local = local.clone(memory_format=torch.contiguous_format if dense.is_contiguous() else torch.preserve_format)
    leaf = DTensor.from_local(local, mesh, placements, shape=dense.shape, stride=dense.stride()).detach()
    if isinstance(tensor, torch.nn.Parameter):
        leaf = torch.nn.Parameter(leaf, requires_grad=False)
    if tensor.requires_grad:
        leaf.requires_grad_().register_post_accumulate_grad_hook(lambda t: setattr(tensor, 'grad', gather(t.grad)))
    return leaf


def write_back(tensor, after):
    """Repeat an in-place update on the whole tensor."""
    after = after.to(tensor.device)
    if tensor.shape != after.shape:
        tensor.data = after.detach()
    if after.requires_grad and (not tensor.requires_grad):
        tensor.copy_(after)
    elif not is_same(tensor, after):
        tensor.detach().copy_(after.detach())


def is_same(left, right):
    return left.shape == right.shape and bool(((left == right) | left.isnan() & right.isnan()).all())


def assert_agreement(copies):
    for other in copies[1:] if isinstance(copies[0], torch.Tensor | int | float | complex) else ():
        if not is_same(torch.as_tensor(copies[0]), torch.as_tensor(other)):
            first, second = (' '.join(str(each).split())[:70] for each in (copies[0], other))
            raise AssertionError(f'ranks disagree about a replicated value: {first} against {second}')


def from_all_ranks(value):
    copies = [None] * dist.get_world_size()
    own = map_leaves(lambda leaf: leaf.detach().to('cpu', copy=True) if torch.is_tensor(leaf) else leaf, value)
    dist.all_gather_object(copies, own)
    return copies


def to_whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def fn(x, target):
    return torch.nn.functional.binary_cross_entropy_with_logits(x, target)


x = torch.ones((3,))
target = torch.tensor([1.0, 1.0, 0.07])
mesh = start_ranks((2,), 'cpu')
run = lambda *tensors: run_sharded(fn, tensors, mesh, [[Replicate()], [Shard(0)]], to_agreed_whole)
result = run(x, target)
got = torch.as_tensor(result).item()
expected = 0.6232616874188818  # in float64; eager gives 0.623262
assert abs(got - expected) <= 2.06e-06, f"got {got}, expected {expected}"
