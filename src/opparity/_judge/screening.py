"""Compares every element of a large value with eager's, in chunks, to find the few that need evidence of their own."""

from collections.abc import Iterator

import torch

from opparity._aten.precision import accumulator, differs

_CHUNK = 2**17
_ROWS_SAMPLED = 256
_SHORT_ROW, _FLAT_ROW = 16, 4096
_STANDS_OUT = 1.1


class Screen:
    """An element's distance is its difference from eager's, over its size.

    The size of one that sums many terms includes the RMS of its row or its column, whichever is smaller.
    """

    def __init__(self, got: torch.Tensor, eager: torch.Tensor, pointwise: bool) -> None:
        self._shape, self._pointwise = got.shape, pointwise
        self._split = got.ndim - 1
        """The first axis of a row. The RMS of a few elements is often tiny by chance, so a short row takes in more."""
        while self._split > 1 and got.shape[self._split :].numel() < _SHORT_ROW:
            self._split -= 1
        self._width = _FLAT_ROW if pointwise or got.ndim == 1 else got.shape[self._split :].numel()
        self._got, self._eager = got.reshape(-1), eager.reshape(-1)
        self._dtype = accumulator(got.dtype) if got.is_floating_point() else torch.float64
        self._step = max(1, _CHUNK // self._width) * self._width
        self._columns = self._column_sizes()
        rows, self._column_totals, self._largest = [], torch.zeros(self._width, dtype=torch.float64), []
        for start in range(0, got.numel(), self._step):
            distances = self._distances(start)
            self._largest.append(distances.max().item())
            if not pointwise:
                rows.append(distances.sum(1))
                self._column_totals += distances.sum(0)
        self._row_totals = torch.cat(rows) if rows else None

    @property
    def largest(self) -> float:
        return max(self._largest)

    def furthest(self, axis: int, count: int) -> torch.Tensor:
        """The indices of this axis whose elements differ most on average, if that is clearly more than is usual."""
        if self._row_totals is None or len(self._shape) == 1:
            return torch.zeros(0, dtype=torch.int64)
        totals, place = self._column_totals.view(self._shape[self._split :]), axis - self._split
        if place < 0:
            totals, place = self._row_totals.view(self._shape[: self._split]), axis
        totals = totals.movedim(place, 0).reshape(self._shape[axis], -1).sum(1)
        largest, indices = totals.topk(min(count, len(totals)))
        return indices[largest > _STANDS_OUT * totals.sort().values[(len(totals) - 1) // 2]]

    def sizes(self, positions: torch.Tensor) -> torch.Tensor:
        """Of the elements at these positions in the flattened value."""
        own = self._eager[positions].to(self._dtype).abs()
        if self._columns is None:
            return own
        rows, inverse = (positions // self._width).unique(return_inverse=True)
        row_sizes = _rms(self._eager.view(-1, self._width)[rows].to(self._dtype), 1)
        return own + torch.minimum(row_sizes[inverse, 0], self._columns[0, positions % self._width])

    def beyond(self, limit: float) -> Iterator[torch.Tensor]:
        """The positions of the elements that are further than this, chunk by chunk, the furthest of all first."""
        for number in sorted(range(len(self._largest)), key=self._largest.__getitem__, reverse=True):
            if self._largest[number] > limit:
                distances = self._distances(number * self._step).flatten()
                found = (distances > limit).nonzero()[:, 0]
                yield found.roll(-int(distances[found].argmax())) + number * self._step

    def _column_sizes(self) -> torch.Tensor | None:
        if self._pointwise or len(self._shape) == 1 or not self._got.is_floating_point():
            return None
        rows = self._eager.view(-1, self._width)
        return _rms(rows[:: max(1, len(rows) // _ROWS_SAMPLED)].to(self._dtype), 0)

    def _distances(self, start: int) -> torch.Tensor:
        """By rows. The last row of a value without rows of its own is padded with zeros."""
        got, eager = (_rows(side[start : start + self._step], self._width) for side in (self._got, self._eager))
        if not got.is_floating_point():
            return (got != eager).double()
        got, eager = got.to(self._dtype), eager.to(self._dtype)
        sizes = eager.abs().add_(torch.finfo(self._dtype).tiny)
        if self._columns is not None:
            sizes += torch.minimum(_rms(eager, 1), self._columns)
        distances = (got - eager).abs_().div_(sizes)
        if distances.sum().isfinite():
            return distances
        return distances.nan_to_num(1e9, 1e9).clamp(max=1e9).where(differs(got, eager), 0)


def _rows(values: torch.Tensor, width: int) -> torch.Tensor:
    missing = -len(values) % width
    return (torch.cat([values, values.new_zeros(missing)]) if missing else values).view(-1, width)


def _rms(values: torch.Tensor, axis: int) -> torch.Tensor:
    """Zero where it is not finite, so that one huge element hides nothing."""
    return (torch.linalg.vector_norm(values, dim=axis, keepdim=True) / values.size(axis) ** 0.5).nan_to_num(0, 0, 0)
