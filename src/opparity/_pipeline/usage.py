"""Which operators networks use most, so that a run with a time limit reaches them first."""

from opparity._catalog.op import USER, canonical_name
from opparity._pipeline.sources import Source

_MOST_USED = """
    matmul add F.linear F.conv2d F.softmax F.layer_norm F.scaled_dot_product_attention mul F.relu F.batch_norm
    F.gelu F.cross_entropy F.embedding sum mean cat F.rms_norm F.silu F.max_pool2d div sub bmm addmm mm F.dropout
    F.group_norm sigmoid tanh softmax F.log_softmax exp log sqrt rsqrt pow where clamp masked_fill Tensor.to
    F.avg_pool2d F.adaptive_avg_pool2d F.interpolate F.pad F.conv1d F.conv_transpose2d Tensor.__getitem__ reshape
    transpose permute Tensor.contiguous Tensor.copy_ split stack gather index_select scatter_add einsum max argmax
    topk sort cumsum var sin cos abs neg eq gt F.mse_loss F.nll_loss F.binary_cross_entropy_with_logits optim.AdamW
"""
_FAMILIES = """
    matmul convolution normalization attention softmax activation binary reduction pooling unary embedding indexing
    loss view joining copying cast comparison resampling sorting scan factory random optimizers modules criteria
    bitwise linalg fft special sequences grouped patterns programs models
"""
_NAMES = {canonical_name(name): place for place, name in enumerate(_MOST_USED.split())}
_FAMILY_PLACES = {family: len(_NAMES) + place for place, family in enumerate(_FAMILIES.split())}


def rank(source: Source) -> int:
    """Lower comes first: the user's own code, the operators that are listed, the rest by family, then OpInfo's."""
    if source.file or (entry := source.entry) is None or entry.family == USER:
        return -1
    return _NAMES.get(entry.name, _FAMILY_PLACES.get(entry.family, len(_NAMES) + len(_FAMILY_PLACES)))
