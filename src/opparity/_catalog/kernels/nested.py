"""Kernels for nested and jagged tensors. A case holds a padded batch and the length of each of its sequences."""

import itertools
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.written import WIDE, Function, dense, kernel

_PADDED = Domain(mild=True, grad=False, contiguous=True)


def _batch(d: Draw) -> Arguments:
    count, longest, features = d.size(1, 9), d.size(1, 35), d.size(1, 35)
    lengths = [longest, *(d.integer(1, longest) for _ in range(count - 1))]
    return call(d.tensor((count, longest, features), _PADDED), lengths[::-1] if d.chance(0.5) else lengths)


def _batch_and_gradient(d: Draw) -> Arguments:
    x, lengths = _batch(d).args
    outputs = d.size(1, 35)
    return call(x, lengths, d.tensor((*x.shape[:2], outputs), _PADDED), d.tensor((outputs, x.shape[2]), _PADDED))


def _sequences(x: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
    return [x[n, :length] for n, length in enumerate(lengths)]


def _nested(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(_sequences(x, lengths))


def _sizes(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return torch.tensor([[length, x.size(2)] for length in lengths], device="cpu")


def _offsets(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], device=x.device)


def _mask(x: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return torch.arange(x.size(1), device=x.device) < torch.tensor(lengths, device=x.device)[:, None]


def _on_nested(op: Function, x: torch.Tensor, lengths: list[int], *args: Any) -> Any:
    return dense(op(_nested(x, lengths), *args))


def _from_list(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(op(_sequences(x, lengths)))


def _from_mask(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(op(x, _mask(x, lengths)))


def _from_sizes(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(op(x, _sizes(x, lengths)))


def _from_example(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(op(x, _nested(x, lengths)))


def _from_buffer(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    sizes = _sizes(x, lengths)
    buffer = torch.cat(_sequences(x, lengths)).flatten()
    return dense(op(buffer, sizes, *torch._nested_compute_contiguous_strides_offsets(sizes)))


def _on_sizes(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return op(_sizes(x, lengths))


def _to_jagged(op: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return op(x, [_offsets(x, lengths)], sum(lengths))


def _from_jagged(op: Function, x: torch.Tensor, lengths: list[int], padding: float) -> Any:
    return op(torch.cat(_sequences(x, lengths)), [_offsets(x, lengths)], [x.size(1)], padding)


def _with_padding(d: Draw) -> Arguments:
    return call(*_batch(d).args, d.pick(0.0, -1.5))


kernel("_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets", _batch, _on_nested)
kernel("to_padded_tensor", _with_padding, _on_nested)
kernel("_nested_tensor_from_tensor_list", _batch, _from_list)
kernel("_nested_tensor_from_mask _nested_tensor_from_mask_left_aligned", _batch, _from_mask)
kernel("_nested_from_padded", _batch, _from_sizes)
kernel("_nested_from_padded_and_nested_example", _batch, _from_example)
kernel("_nested_view_from_buffer _nested_view_from_buffer_copy", _batch, _from_buffer)
kernel("_nested_compute_contiguous_strides_offsets", _batch, _on_sizes)
kernel("_padded_dense_to_jagged_forward", _batch, _to_jagged)
kernel("_jagged_to_padded_dense_forward", _with_padding, _from_jagged)


def _after_a_selection(backward: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(backward(x[0, : lengths[0]], _nested(x, lengths), 0, 0))


def _after_a_sum(backward: Function, x: torch.Tensor, lengths: list[int]) -> Any:
    return dense(backward(_nested(x[..., :1], lengths), _nested(x, lengths), [2], True))


def _after_a_linear(backward: Function, x: torch.Tensor, lengths: list[int], grad: Any, weight: Any) -> Any:
    return dense(backward(_nested(x, lengths), _nested(grad, lengths), weight, [True] * 3))


def _after_a_product(backward: Function, x: torch.Tensor, lengths: list[int], grad: Any, weight: Any) -> Any:
    others = torch.nested.as_nested_tensor([weight.T] * len(lengths))
    return dense(backward(_nested(grad, lengths), _nested(x, lengths), others, [True] * 2))


kernel("_nested_select_backward", _batch, _after_a_selection, WIDE)
kernel("_nested_sum_backward", _batch, _after_a_sum, WIDE)
kernel("linear_backward", _batch_and_gradient, _after_a_linear, WIDE)
kernel("matmul_backward", _batch_and_gradient, _after_a_product, WIDE)
