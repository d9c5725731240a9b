"""Ways to lay a tensor out in memory. Each returns a tensor of the same shape."""

import torch

FILLER = 77


def with_axes_in_order(tensor, order):
    back = [order.index(axis) for axis in range(tensor.dim())]
    return (
        tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(back)
    )


def transposed(tensor):
    return with_axes_in_order(tensor, list(range(tensor.dim()))[::-1])


def channels_last(tensor):
    axes = list(range(tensor.dim()))
    return with_axes_in_order(tensor, axes[:1] + axes[2:] + axes[1:2])


def stepped(tensor):
    """No axis has a stride of 1."""
    whole = tensor.new_full([2 * size for size in tensor.shape], FILLER)
    return whole[(slice(None, None, 2),) * tensor.dim()].copy_(tensor)


def cropped(tensor):
    """Rows are contiguous, but no two axes merge."""
    whole = tensor.new_full([size + 1 for size in tensor.shape], FILLER)
    return whole[(slice(1, None),) * tensor.dim()].copy_(tensor)


def misaligned(tensor):
    whole = tensor.new_full([tensor.numel() + 1], FILLER)
    return whole[1:].view(tensor.shape).copy_(tensor)


def first_axis_expanded(tensor):
    return tensor[:1].expand_as(tensor)


def last_axis_expanded(tensor):
    return tensor[..., :1].expand_as(tensor)


# These keep the values, and can be written to.
WRITABLE = [transposed, channels_last, stepped, cropped, misaligned]
LAYOUTS = [*WRITABLE, first_axis_expanded, last_axis_expanded]


def assert_surroundings_untouched(tensor):
    """The rest of the storage holds the filler still. This overwrites the tensor."""
    tensor.fill_(FILLER)
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    assert tensor.as_strided([length], [1], 0).eq(tensor.new_full((), FILLER)).all()
