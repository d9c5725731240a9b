# Helpers on whole tensors, for several families of ops.
helpers: |
  def check_index_dtype(index, name):
      check(
          index.dtype == i32 or index.dtype == i64,
          f"{name} must be int32 or int64, not {index.dtype}",
      )

  # Zeros for a sum to start from, which cost no memory and no pass of their own.
  def zeros_as(x):
      return x.new_zeros(()).expand(x.shape)

  # The dtype in which a tensor's values are computed.
  def wide_dtype(x):
      return torch.promote_types(x.dtype, f32)

  def check_same_dtype(x, like, name):
      check(x.dtype == like.dtype, f"{name} must be {like.dtype}, not {x.dtype}")

  # Narrow integers share the kernels of int64.
  def float_or_long(x):
      return x if x.is_floating_point() else x.long()

  # A dim as a position, where a 0-d tensor counts as a vector.
  def axis_of(x, dim):
      rank = max(x.dim(), 1)
      check(-rank <= dim < rank, f"dimension {dim} is out of range for shape {x.shape}")
      return dim % rank

  # Signals, images and volumes share kernels, as (N, C, D, H, W). Their `rank` is 1, 2 or 3.
  def as_volumes(x, rank):
      check(
          rank < x.dim() <= rank + 2,
          f"the input must be {rank + 1}-D or {rank + 2}-D, but its shape is {x.shape}",
      )
      if x.dim() == 5:
          return x
      batch = x.size(0) if x.dim() == rank + 2 else 1
      return x.view(batch, x.size(-rank - 1), *[1] * (3 - rank), *x.shape[-rank:])

  def three_axes(sizes, rank):
      check(len(sizes) == rank, f"expects {rank} sizes, not {sizes}")
      return [1] * (3 - rank) + sizes

  # Takes a result back to the form of the input `x`.
  def from_volumes(y, x, rank):
      return in_format_of(y if x.dim() == 5 else y.view(*x.shape[:-rank], *y.shape[-rank:]), x, rank)

  # Callers rely on torch's results being contiguous, unless the input is channels-last.
  def in_format_of(y, x, rank):
      is_channels_last = rank > 1 and x.dim() == rank + 2 and x.movedim(1, -1).is_contiguous()
      return y if is_channels_last and not x.is_contiguous() else y.contiguous()
