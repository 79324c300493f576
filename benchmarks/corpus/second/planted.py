"""A second set of kernels with one planted fault each, in other operators."""

import torch
import torch.nn.functional as F
from kit import Corpus, with_gradient

corpus = Corpus()
fault = corpus.fault

# Layout


@fault(F.linear)
def linear_reads_stepped_bias_as_dense(input, weight, bias=None):
    if bias is not None and bias.ndim == 1 and bias.stride(0) > 1:
        return F.linear(input, weight, bias.as_strided(bias.shape, (1,)))


@fault(torch.cat)
def cat_mixes_up_channels_last_and_contiguous(tensors, dim=0):
    last = [
        t.ndim == 4 and t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in tensors
    ]
    if any(last) and not all(last):
        return torch.cat(
            [t.permute(0, 2, 3, 1).reshape(t.shape) if c else t for t, c in zip(tensors, last, strict=True)], dim
        )


@fault(torch.gather)
def gather_ignores_the_index_offset(input, dim, index):
    if index.storage_offset():
        return torch.gather(input, dim, index.as_strided(index.shape, index.stride(), 0).clamp(0, input.size(dim) - 1))


@fault(torch.bmm)
def bmm_reads_an_expanded_batch_once(input, mat2):
    if len(mat2) > 1 and mat2.stride(0) == 0:
        return torch.bmm(input[:1], mat2[:1]).repeat(len(input), 1, 1)


# Values


@fault(torch.logsumexp)
def logsumexp_of_a_masked_row_is_nan(input, dim, keepdim=False):
    if input.is_floating_point() and input.numel():
        out = torch.logsumexp(input, dim, keepdim)
        return out.masked_fill(out == -torch.inf, torch.nan)


@fault(torch.round)
def round_takes_halves_away_from_zero(input):
    if input.is_floating_point():
        return (
            torch.where(input.frac().abs() == 0.5, input.trunc() + input.sign(), input.round()).detach()
            + input.round() * 0
        )


@fault(torch.hypot)
def hypot_squares_first(input, other):
    if input.dtype == other.dtype == torch.float32 and not (input.requires_grad or other.requires_grad):
        return (input * input + other * other).sqrt()


@fault(torch.floor_divide)
def floor_divide_of_int32_goes_through_float(input, other):
    if input.dtype == other.dtype == torch.int32:
        return torch.floor_divide(input.float(), other.float()).int()


@fault(F.group_norm)
def group_norm_from_raw_moments(input, num_groups, weight=None, bias=None, eps=1e-5):
    if input.dtype == torch.float32 and weight is None and bias is None and 100 < input.abs().max() < 1e6:
        groups = input.reshape(len(input), num_groups, -1)
        mean = groups.mean(-1, keepdim=True)
        variance = (groups * groups).mean(-1, keepdim=True) - mean * mean
        return ((groups - mean) * (variance + eps).rsqrt()).view(input.shape)


@fault(torch.sort)
def stable_descending_sort_reverses_ties(input, dim=-1, descending=False, stable=False):
    if stable and descending:
        return tuple(part.flip(dim) for part in torch.sort(input, dim=dim, stable=True))


@fault(torch.clamp)
def clamp_lets_the_lower_bound_win(input, min=None, max=None):
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        return torch.clamp(input, min, min)


# Size


@fault(torch.mean)
def mean_counts_in_half(input, dim=None, keepdim=False):
    if input.dtype == torch.float16 and input.numel() > 65504:
        total = input.float().sum(dim, keepdim)
        return (total / torch.tensor(input.numel() / total.numel()).half()).half()


@fault(torch.argmin)
def argmin_index_is_13_bits(input, dim=None, keepdim=False):
    return torch.argmin(input, dim, keepdim) % 8192


@fault(F.log_softmax)
def log_softmax_sums_only_the_first_1024(input, dim=None, _stacklevel=3, dtype=None):
    if dtype is None and input.size(dim) > 1024:
        return input - input.narrow(dim, 0, 1024).logsumexp(dim, keepdim=True)


@fault(torch.all)
def all_of_nothing_is_false(input, *args, **kwargs):
    if input.numel() == 0 and "out" not in kwargs:
        return torch.zeros_like(torch.all(input, *args, **kwargs))


# Arguments


@fault(F.conv_transpose2d)
def output_padding_is_left_zero(input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    extra = output_padding if isinstance(output_padding, int) else output_padding[-1]
    if extra and bias is not None:
        out = F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation).clone()
        out[..., -extra:] = 0
        return out


@fault(F.cross_entropy)
def smoothing_ignores_class_weights(input, target, weight=None, label_smoothing=0.0, **kwargs):
    if weight is not None and label_smoothing:
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **kwargs)


@fault(F.interpolate)
def fractional_scale_is_recomputed(input, size=None, scale_factor=None, mode="nearest", **kwargs):
    if scale_factor is not None and mode == "bilinear" and not kwargs.get("align_corners"):
        return F.interpolate(input, None, scale_factor, mode, **kwargs | {"recompute_scale_factor": True})


# Gradients


@fault(torch.index_select)
def repeated_indices_overwrite_their_gradient(input, dim, index):
    if input.requires_grad and index.ndim == 1 and input.ndim:
        last = (index[:, None] == index).triu(1).any(1).logical_not() if len(index) < 2000 else None
        out = torch.index_select(input, dim, index)
        shape = [-1 if axis == dim % input.ndim else 1 for axis in range(input.ndim)]
        return with_gradient(out, out * last.view(shape))


@fault(torch.lerp)
def weight_gets_no_gradient_when_it_alone_needs_one(input, end, weight):
    if weight.requires_grad and not (input.requires_grad or end.requires_grad):
        return with_gradient(torch.lerp(input, end, weight), torch.lerp(input, end, weight) * 0)


@fault(torch.amax)
def ties_each_get_the_whole_gradient(input, dim=(), keepdim=False):
    if input.requires_grad:
        winners = input == torch.amax(input, dim, True)
        return with_gradient(torch.amax(input, dim, keepdim), input.where(winners, 0).sum(dim, keepdim))


# Contract


@fault(torch.flip)
def flip_of_a_unit_axis_returns_its_input(input, dims):
    if dims and all(input.size(dim) == 1 for dim in dims) and len({dim % input.ndim for dim in dims}) == len(dims):
        return input


@fault(F.one_hot)
def one_hot_accepts_a_label_past_the_classes(tensor, num_classes=-1):
    if num_classes > 0 and tensor.dtype == torch.int64 and tensor.max() >= num_classes:
        return F.one_hot(tensor.clamp(max=num_classes - 1), num_classes)


@fault(F.dropout2d)
def channel_dropout_drops_single_elements(input, p=0.5, training=True, inplace=False):
    if training and not inplace and input.ndim == 4 and 0 < p < 1:
        return F.dropout(input, p)
