# `x[indices]` and `x[indices] = values`, as ATen spells them. Each comes down to a view of x
# with one indexed axis.
helpers: |
  def is_mask(index):
      return index.dtype == bool or index.dtype == u8

  # The first axis that each tensor of `indices` subscripts, and those tensors.
  def placed_indices(x, indices, values):
      check_same_dtype(values, x, "values")
      check(values.device == x.device or values.dim() == 0, f"values must be on {x.device}")
      axes, found, axis = [0][:0], [x][:0], 0
      for index in indices:
          if index is None:
              axis += 1
              continue
          axes.append(axis)
          found.append(index)
          if is_mask(index):
              covered = x.shape[axis:axis + index.dim()]
              check(index.dim() > 0, "a mask must have an axis")
              check(index.shape == covered, f"a mask's shape must be {covered}, not {index.shape}")
              axis += index.dim()
          else:
              check_index_dtype(index, "an index")
              axis += 1
          check(index.is_cpu or index.device == x.device, f"indices must be on the CPU or on {x.device}")
      check(axis <= x.dim(), f"too many indices for the shape {x.shape}")
      check(len(found) > 0, "expects an index")
      return axes, found

  # Values that are the same wherever a lone mask is set need no count, and so no wait for the GPU.
  def is_masked_fill(x, axes, indices, values):
      varying = values.dim() - (x.dim() - axes[0] - indices[0].dim()) - 1
      return len(indices) == 1 and is_mask(indices[0]) and (varying < 0 or values.size(varying) == 1)

  def mask_over(x, axis, mask):
      return mask.to(x.device, bool).view(*mask.shape, *[1] * (x.dim() - axis - mask.dim()))

  def with_masked(x, axis, mask, values, accumulate):
      before, after = x.shape[:axis], x.shape[axis + mask.dim():]
      spread = values.to(x.device).expand(*before, 1, *after).reshape(*before, *[1] * mask.dim(), *after)
      return torch.where(mask_over(x, axis, mask), x + spread if accumulate else spread, x)

  # The first and last indexed axis, the positions once those are one, and the values for each.
  def as_rows(x, axes, indices, values):
      lists, listed = [x][:0], [0][:0]
      for axis, index in zip(axes, indices):
          columns = index.nonzero().unbind(1) if is_mask(index) else [index]
          lists.extend([each.to(x.device, i64) for each in columns])
          listed.extend([axis + at for at in range(len(columns))])
      lists = torch.broadcast_tensors(*lists)
      first, last, count = listed[0], listed[-1], lists[0].numel()
      # Whole axes between the indexed ones get every index.
      between = [x.size(axis) for axis in range(first, last) if axis not in listed]
      before, after, shape = x.shape[:first], x.shape[last + 1:], lists[0].shape
      lists = [each.view(*shape, *[1] * len(between)) for each in lists]
      ordinals, rest = _ordinal(None, lists[0], x.size(first)), len(between)
      for axis in range(first + 1, last + 1):
          if axis in listed:
              index = lists[sum(1 for each in listed if each < axis)]
          else:
              rest -= 1
              index = torch.arange(x.size(axis), device=x.device).view(x.size(axis), *[1] * rest)
          ordinals = _ordinal(ordinals, index, x.size(axis))
      # As in NumPy, the indices' shape comes first if they are not side by side.
      if len(between) == 0:
          terms = values.to(x.device).expand(*before, *shape, *after)
      else:
          terms = values.to(x.device).expand(*shape, *before, *between, *after)
          terms = terms.movedim([len(shape) + axis for axis in range(first)], list(range(first)))
      return first, last, ordinals.flatten() - 1, terms.reshape(*before, count * prod(between), *after)

  def flat_positions(x, index, source):
      check_same_dtype(source, x, "source")
      check(index.dtype == i64, f"index must be int64, not {index.dtype}")
      check(index.numel() == source.numel(), "index and source must have the same number of elements")
      return _ordinal(None, index.flatten(), x.numel()) - 1

  def with_rows(x, first, last, positions, values, accumulate):
      rows = x.flatten(first, last)
      if accumulate:
          return index_add(rows, first, positions, values).view(x.shape)
      return _index_copy(rows, first, positions, values).view(x.shape)

  # It takes time in proportion to the values, if one stride walks the axes from `first` to `last`.
  def put_rows(x, first, last, positions, values, accumulate):
      long = [axis for axis in range(first, last + 1) if x.size(axis) != 1]
      if not all(x.stride(a) == x.stride(b) * x.size(b) for a, b in zip(long, long[1:])):
          x.copy_(with_rows(x, first, last, positions, values, accumulate))
      else:
          shape = x.shape[:first] + [prod(x.shape[first:last + 1])] + x.shape[last + 1:]
          rows = x if len(shape) == x.dim() else x.view(shape)
          if accumulate:
              index_add_(rows, first, positions, values)
          else:
              _index_copy_(rows, first, positions, values)

ops:
- func: index.Tensor(Tensor self, Tensor?[] indices) -> Tensor
  doc: |
    `input[indices]`, where None stands for a whole axis. Its gradient is summed by `index_put`.
  types: {T: [bool, ints, floats]}
  replaces: index
  inputs: |
    self: T[A, N, Z]
    indices = [None, torch.arange(5) % N - 1]
  composite: return torch.index(self, indices)

- &put_in_place
  func: index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor(a!)
  doc: |
    `input[indices] = values`, or with `accumulate` the sum of all that is put in each place.

    `indices` has tensors of positions, which may count from the end, masks, and None for a whole
    axis. Without `accumulate`, the last value for a place stays, and only that one has a gradient.
  types: {T: [bool, ints, floats]}
  replaces: index_put_
  inputs: |
    self: T[N, Z]
    indices = [torch.arange(5) % N - 1]
    values: T[5, Z]
  composite: |
    axes, found = placed_indices(self, indices, values)
    if not is_masked_fill(self, axes, found, values):
        first, last, positions, terms = as_rows(self, axes, found, values)
        put_rows(self, first, last, positions, terms, accumulate)
    elif values.dim() == 0 and values.is_cpu and not accumulate:
        self.masked_fill_(mask_over(self, axes[0], found[0]), values)
    else:
        self.copy_(with_masked(self, axes[0], found[0], values, accumulate))

- <<: *put_in_place
  func: index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor
  doc: As `index_put_`, on a copy.
  autogen: [out]
  replaces: index_put
  composite: |
    axes, found = placed_indices(self, indices, values)
    if is_masked_fill(self, axes, found, values):
        return with_masked(self, axes[0], found[0], values, accumulate)
    first, last, positions, terms = as_rows(self, axes, found, values)
    return with_rows(self, first, last, positions, terms, accumulate)

# torch's own backward formulas call this one.
- <<: *put_in_place
  func: _index_put_impl_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False, bool unsafe=False) -> Tensor(a!)
  replaces: _index_put_impl_
  composite: index_put_(self, indices, values, accumulate)

- &put
  func: put_(Tensor(a!) self, Tensor index, Tensor source, bool accumulate=False) -> Tensor(a!)
  doc: As `index_put_`, with one index into the flattened `input` for each element of `source`.
  types: {T: [bool, ints, floats]}
  replaces: put_
  inputs: |
    self: T[N, Z]
    index: i64[E] = between(-N * Z, N * Z - 1)
    source: T[E]
  composite: |
    put_rows(self, 0, self.dim() - 1, flat_positions(self, index, source), source.flatten(), accumulate)

- <<: *put
  func: put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor
  doc: As `put_`, on a copy.
  autogen: [out]
  replaces: put
  composite: |
    return with_rows(self, 0, self.dim() - 1, flat_positions(self, index, source), source.flatten(), accumulate)

# Extends a row-major position by one more axis. It counts from 1, so that the 0 which a bad index
# leaves on a GPU lies outside the tensor.
- func: _ordinal(Tensor? outer, Tensor index, SymInt length) -> Tensor
  types: {T: i64}
  inputs: |
    length = between(3, 9)
    index = between(-3, 2)
  pointwise: |
    check(-length <= index < length, "an index is out of bounds for its axis")
    own = 1 + (index + length if index < 0 else index)
    if outer is None:
        return own
    return (outer - 1) * length + own if outer > 0 else 0

- func: _index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor
  types: {T: [bool, ints, floats]}
  autogen: [inplace]
  kernel: |
    self: T[*A, N @ dim, *Z]
    index: i64[E]
    source: T[*A, E, *Z]
    result: T[*A, N, *Z] = self
    for a, e, z in grid(A, E, Z):
        result[a, index[e], z] = source[a, e, z]
