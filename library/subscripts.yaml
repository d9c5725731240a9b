# `x[indices]` and `x[indices] = values`, as ATen spells them. Each comes down to a view of x
# with one indexed axis.
helpers: |
  def is_mask(index):
      return index.dtype == bool or index.dtype == u8

  # The first axis that each tensor of `indices` subscripts, and those tensors.
  def placed_indices(x, indices):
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

  # Whether one stride walks the axes from `first` to `last`.
  def axes_merge(x, first, last):
      long = [axis for axis in range(first, last + 1) if x.size(axis) != 1]
      return all(x.stride(a) == x.stride(b) * x.size(b) for a, b in zip(long, long[1:]))

  def put_rows(x, first, last, positions, values, accumulate):
      is_view = axes_merge(x, first, last)
      rows = x.flatten(first, last)
      if accumulate:
          index_add_(rows, first, positions, values)
      else:
          _index_copy_(rows, first, positions, values)
      if not is_view:
          x.copy_(rows.view(x.shape))

  # Values that are the same wherever a mask is set need no count, and so no wait for the GPU.
  def put_masked(x, axis, mask, values, accumulate):
      before, after = x.shape[:axis], x.shape[axis + mask.dim():]
      chosen = mask.to(x.device, bool).view(*mask.shape, *[1] * len(after))
      if values.dim() == 0 and values.is_cpu and not accumulate:
          x.masked_fill_(chosen, values)
      else:
          spread = values.to(x.device).expand(*before, 1, *after).reshape(*before, *[1] * mask.dim(), *after)
          x.copy_(torch.where(chosen, x + spread if accumulate else spread, x))

  def put_listed(x, axes, indices, values, accumulate):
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
      positions, rest = lists[0].new_zeros(()), len(between)
      for axis in range(first, last + 1):
          if axis in listed:
              index = lists[sum(1 for each in listed if each < axis)].view(*shape, *[1] * len(between))
          else:
              rest -= 1
              index = torch.arange(x.size(axis), device=x.device).view(x.size(axis), *[1] * rest)
          positions = _row_major(positions, index, x.size(axis))
      # As in NumPy, the indices' shape comes first if they are not side by side.
      if len(between) == 0:
          terms = values.to(x.device).expand(*before, *shape, *after)
      else:
          terms = values.to(x.device).expand(*shape, *before, *between, *after)
          terms = terms.movedim([len(shape) + axis for axis in range(first)], list(range(first)))
      terms = terms.reshape(*before, count * prod(between), *after)
      put_rows(x, first, last, positions.flatten(), terms, accumulate)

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
    check_same_dtype(values, self, "values")
    check(values.device == self.device or values.dim() == 0, f"values must be on {self.device}")
    axes, found = placed_indices(self, indices)
    varying = values.dim() - (self.dim() - axes[0] - found[0].dim()) - 1
    if len(found) == 1 and is_mask(found[0]) and (varying < 0 or values.size(varying) == 1):
        put_masked(self, axes[0], found[0], values, accumulate)
    else:
        put_listed(self, axes, found, values, accumulate)

- <<: *put_in_place
  func: index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor
  doc: As `index_put_`, on a copy.
  autogen: [out]
  replaces: index_put
  composite: |
    result = self.clone()
    index_put_(result, indices, values, accumulate)
    return result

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
    check_same_dtype(source, self, "source")
    check(index.dtype == i64, f"index must be int64, not {index.dtype}")
    check(index.numel() == source.numel(), "index and source must have the same number of elements")
    positions = _row_major(index.new_zeros(()), index.flatten(), self.numel())
    target = self.view(1) if self.dim() == 0 else self
    put_rows(target, 0, target.dim() - 1, positions, source.flatten(), accumulate)

- <<: *put
  func: put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor
  doc: As `put_`, on a copy.
  autogen: [out]
  replaces: put
  composite: |
    result = self.clone()
    put_(result, index, source, accumulate)
    return result

# Extends positions among some axes by one more axis.
- func: _row_major(Tensor outer, Tensor index, SymInt length) -> Tensor
  types: {T: i64}
  inputs: |
    length = between(3, 9)
    index = between(-3, 2)
  pointwise: |
    check(-length <= index < length, "an index is out of bounds for its axis")
    return outer * length + (index + length if index < 0 else index)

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
