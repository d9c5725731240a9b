# Reads and sums through index tensors. Their derivatives are in derivatives.yaml.
helpers: |
  def check_offsets(offsets, s, count):
      previous, offset = offsets[max(s - 1, 0)], offsets[s]
      check(s > 0 or offset == 0, "offsets must start at 0")
      check(previous <= offset, "offsets must not decrease")
      check(offset <= count, "offsets must not pass the number of indices")

  # The rest work on whole tensors.

  def check_index_dtype(index, name):
      check(
          index.dtype == i32 or index.dtype == i64,
          f"{name} must be int32 or int64, not {index.dtype}",
      )

  # Zeros for a sum to start from, which cost no memory and no pass of their own.
  def zeros_as(x):
      return x.new_zeros(()).expand(x.shape)

  def extended(x, shape):
      for axis in range(min(x.dim(), len(shape))):
          if x.size(axis) != shape[axis]:
              rest = list(x.shape)
              rest[axis] = shape[axis] - x.size(axis)
              x = torch.cat([x, x.new_zeros(rest)], axis)
      return x

  # The dtype in which a tensor's values are computed.
  def wide_dtype(x):
      return torch.promote_types(x.dtype, f32)

  # For each position, one over the number of counted positions that have its key.
  def shares(keys, is_counted, count, dtype):
      totals = index_add(keys.new_zeros(count, dtype=i64), 0, keys, is_counted.long())
      return index_select(totals, 0, keys).clamp_min(1).to(dtype).reciprocal()

  # The bag that holds each position, or -1 if it is padding or follows the last bag.
  def bags_of(indices, offsets, bags, padding_idx):
      found = torch.searchsorted(offsets.contiguous(), positions_along(indices, 0), right=True) - 1
      found = found.masked_fill(found >= bags, -1)
      return found if padding_idx is None else found.masked_fill(indices == padding_idx, -1)

  # What the mean multiplies each position's row by.
  def mean_factors(bag, bags, dtype):
      return shares(bag + 1, bag >= 0, bags + 1, dtype)

  # A sparse tensor whose coordinates along `axis` are a caller's indices. Checking them would
  # wait for the GPU. The forward has reported any that are out of range, so they add nothing.
  def sparse_sum(coordinates, axis, values, shape):
      if shape[axis] == 0:
          coordinates, values = [each[:0] for each in coordinates], values[:0]
      inside = coordinates[axis].clamp(0, max(shape[axis] - 1, 0))
      is_outside = (inside != coordinates[axis]).view(inside.size(0), *[1] * (values.dim() - 1))
      coordinates[axis] = inside
      values = values.masked_fill(is_outside, 0)
      return torch.sparse_coo_tensor(torch.stack(coordinates), values, shape, check_invariants=False)

  # Each element's position along an axis.
  def positions_along(x, axis):
      along = torch.arange(x.size(axis), device=x.device)
      return along.view(-1, *[1] * (x.dim() - 1 - axis)).expand(x.shape)

ops:
- func: index_select(Tensor self, int dim, Tensor index) -> Tensor
  doc: |
    The slices of `input` along `dim` that a 1-D `index` lists.

    An index that is negative or too large is an error.
  types: {T: [bool, ints, floats], I: [i32, i64]}
  autogen: [out]
  reference: torch.index_select(self, dim, index)
  replaces: index_select
  kernel: |
    self: T[*A, N @ dim, *Z]
    index: I[E @ 0]
    result: T[*A, E, *Z]
    for a, e, z in grid(A, E, Z):
        result[a, e, z] = self[a, index[e], z]

- func: index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor
  doc: |
    Adds `alpha` times slice `e` of `source` to slice `index[e]` of `input`, along `dim`.

    Indices may repeat. Halves are summed in float32 and rounded once, and bools are or-ed.
  types: {T: [bool, ints, floats], I: [i32, i64]}
  autogen: [inplace, out]
  reference: torch.index_add(self, dim, index, source, alpha=alpha)
  replaces: index_add
  kernel: |
    self: T[*A, N @ dim, *Z]
    index: I[E @ 0]
    source: T[*A, E, *Z]
    result: T[*A, N, *Z] = self
    factor = alpha
    if T == u8:  # A negative alpha does not fit, but subtracts.
        factor = u8(i64(f64(alpha)))
        check(f64(alpha) % 1 == 0 and abs(f64(alpha)) < 256, "alpha does not fit uint8")
    for a, e, z in grid(A, E, Z):
        if T == bool:
            result[a, index[e], z] |= source[a, e, z] & (alpha != 0)
        else:
            result[a, index[e], z] += factor * source[a, e, z]

- func: gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor
  doc: |
    For each element of `index`, the element of `input` at the same place but along `dim`.

    With `dim=0`, `result[i, j]` is `input[index[i, j], j]`. Along the other axes, `index`
    may be shorter than `input`. With `sparse_grad`, the gradient is a sparse tensor.
  autogen: [out]
  reference: torch.gather(self, dim, index)
  replaces: gather
  composite: |
    if index.numel() > 0:
        return _gather(self, dim, index)
    # As in torch, an empty index may have any rank and dtype.
    rank = max(self.dim(), 1)
    check(-rank <= dim < rank, f"dimension {dim} is out of range for shape {self.shape}")
    return self.new_zeros(index.shape)

- func: _gather(Tensor self, int dim, Tensor index) -> Tensor
  types: {T: [bool, ints, floats], I: [i32, i64]}
  kernel: |
    self: T[*SA, N @ dim, *SZ]
    index: I[*A, E @ dim, *Z]
    check(A <= SA and Z <= SZ, "index must have the input's rank, and be no larger but along dim")
    result: T[*A, E, *Z]
    for a, e, z in grid(A, E, Z):
        result[a, e, z] = self[a, index[a, e, z], z]

- func: scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor
  doc: |
    Adds elements of `src` to `input`, at the places along `dim` that `index` gives.

    With `dim=0`, `src[i, j]` is added to `input[index[i, j], j]`. `index` may be shorter
    than `src` along any axis, and than `input`. Halves are summed in float32 and rounded
    once, and bools are or-ed.
  types: {T: [bool, ints, floats], I: [i32, i64]}
  autogen: [inplace, out]
  reference: torch.scatter_add(self, dim, index, src)
  replaces: scatter_add
  kernel: |
    self: T[*SA, N @ dim, *SZ]
    index: I[*A, E @ dim, *Z]
    src: T[*RA, M @ dim, *RZ]
    check(A <= SA and Z <= SZ, "index must have the input's rank, and be no larger but along dim")
    check(A <= RA and E <= M and Z <= RZ, "index must have the rank of src, and be no larger")
    result: T[*SA, N, *SZ] = self
    for a, e, z in grid(A, E, Z):
        if T == bool:
            result[a, index[a, e, z], z] |= src[a, e, z]
        else:
            result[a, index[a, e, z], z] += src[a, e, z]

- func: bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor
  doc: |
    How often each of 0, 1, 2... occurs in a 1-D tensor of integers, none negative.

    The result is as long as the largest value needs, and at least `minlength`, so a call
    waits for the GPU. Given `weights`, it sums those instead: in float32 if they are
    float32, and otherwise in float64.
  types: {I: ints}
  autogen: [out]
  reference: torch.bincount(self, weights, minlength)
  replaces: bincount
  composite: |
    check(self.dim() == 1, f"the input must be 1-D, but its shape is {self.shape}")
    values = self if I == i64 else self.int()
    if weights is None:
        return _bincount(values, None, minlength)
    return _bincount(values, weights if weights.dtype == f32 else weights.double(), minlength)

- func: _bincount(Tensor self, Tensor? weights, SymInt minlength) -> Tensor
  types: {I: [i32, i64], W: [f32, f64]}
  kernel: |
    self: I[E]
    weights: W[E]
    check(minlength >= 0, "minlength must not be negative")
    def checked(value):
        check(value >= 0, "the input must not be negative")
        return value
    top = i64(max((checked(self[e]) for e in range(E)), default=-1))
    check(top < 2**60, "the input's largest value would need too many bins")
    if weights is None:
        result: i64[max(top + 1, minlength)] = 0
    else:
        result: W[max(top + 1, minlength)] = 0
    for e in grid(E):
        result[self[e]] += 1 if weights is None else weights[e]

- func: embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor
  doc: |
    The rows of the matrix `weight` that `indices` lists, in the shape of `indices`.

    The other arguments change only the gradient. Row `padding_idx` gets none, and a
    negative one names no row. `scale_grad_by_freq` divides each row's by the number of
    times that the row is listed. `sparse` makes it a sparse tensor.
  types: {T: [bool, ints, floats], I: [i32, i64]}
  autogen: [out]
  reference: weight[indices]
  replaces: embedding
  kernel: |
    weight: T[V, D]
    indices: I[*B]
    result: T[*B, D]
    for b, d in grid(B, D):
        result[b, d] = weight[indices[b], d]

- func: _embedding_backward(Tensor upstream, Tensor indices, SymInt rows, SymInt padding_idx) -> Tensor
  types: {T: floats, I: [i32, i64]}
  kernel: |
    upstream: T[E, D]
    indices: I[E]
    result: T[rows, D] = 0
    for e, d in grid(E, D):
        if indices[e] != padding_idx:
            result[indices[e], d] += upstream[e, d]

- func: embedding_bag(Tensor weight, Tensor indices, Tensor? offsets=None, str mode="mean", Tensor? per_sample_weights=None, bool include_last_offset=False, SymInt? padding_idx=None, bool scale_grad_by_freq=False) -> Tensor
  doc: |
    The "sum", "mean" or "max" of each bag of rows of the matrix `weight`.

    Bag `b` lists the rows `indices[offsets[b]:offsets[b + 1]]`. The last one runs to the
    end of `indices`, unless `include_last_offset` says that `offsets` also holds its end.
    With 2-D `indices` and no `offsets`, each row of `indices` is a bag.

    An empty bag gives zeros. Row `padding_idx`, which may count from the end, is left out
    of every bag. `per_sample_weights` has a factor for each index, and needs "sum".
    "max" propagates NaN, and gives the gradient to the first of equals.
    `scale_grad_by_freq` divides each row's gradient by the number of times that it is used.
  types: {T: floats}
  composite: |
    check(mode in ("sum", "mean", "max"), f"mode must be sum, mean or max, not {mode}")
    check(weight.dim() == 2, f"weight must be 2-D, but its shape is {weight.shape}")
    check_index_dtype(indices, "indices")
    factors = per_sample_weights
    if per_sample_weights is not None:
        check(mode == "sum", f"per_sample_weights needs the mode sum, not {mode}")
        check(
            per_sample_weights.shape == indices.shape,
            f"per_sample_weights must have the shape of indices, {indices.shape}, "
            f"not {per_sample_weights.shape}",
        )
        factors = per_sample_weights.flatten()

    if offsets is None:
        check(indices.dim() == 2, f"without offsets, indices must be 2-D, not {indices.shape}")
        starts = torch.arange(indices.size(0), device=indices.device) * indices.size(1)
        bags = indices.size(0)
    else:
        check(indices.dim() == 1, f"with offsets, indices must be 1-D, not {indices.shape}")
        check(offsets.dim() == 1, f"offsets must be 1-D, but its shape is {offsets.shape}")
        check_index_dtype(offsets, "offsets")
        starts = offsets.long()
        bags = offsets.size(0) - (1 if include_last_offset else 0)
        check(bags >= 0, "with include_last_offset, offsets must not be empty")

    padding = padding_idx
    if padding_idx is not None:
        rows = weight.size(0)
        check(-rows <= padding_idx < rows, f"padding_idx {padding_idx} is out of range for {rows} rows")
        padding = padding_idx % rows

    if mode == "max":
        check(not scale_grad_by_freq, "scale_grad_by_freq does not go with the mode max")
        return _embedding_bag_max(weight, indices.flatten().long(), starts, bags, padding)[0]
    return _embedding_bag_sum(
        weight, indices.flatten(), starts, factors, bags, padding, mode == "mean", scale_grad_by_freq
    )

- func: _embedding_bag_sum(Tensor weight, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt bags, SymInt? padding_idx, bool mean, bool scale_grad_by_freq) -> Tensor
  types: {T: floats, I: [i32, i64]}
  kernel: |
    weight: T[V, D]
    indices: I[E]
    offsets: i64[S]
    per_sample_weights: T[E]
    check(bags <= S, "each bag needs an offset")
    result: T[bags, D]
    def term(e, d):
        value = weight[indices[e], d]
        return value if per_sample_weights is None else per_sample_weights[e] * value
    for s in grid(S):
        check_offsets(offsets, s, E)
    for b, d in grid(bags, D):
        start, stop = offsets[b], offsets[b + 1] if b + 1 < S else E
        total, count = 0, stop - start
        if padding_idx is None:  # A test in this loop would add a third to its time.
            for e in range(start, stop):
                total += term(e, d)
        else:
            for e in range(start, stop):
                if indices[e] == padding_idx:
                    count -= 1
                else:
                    total += term(e, d)
        result[b, d] = total / max(count, 1) if mean else total

# `winners` has the row that each value came from, or the number of rows in an empty bag.
- func: _embedding_bag_max(Tensor weight, Tensor indices, Tensor offsets, SymInt bags, SymInt? padding_idx) -> (Tensor values, Tensor winners)
  kernel: |
    weight: T[V, D]
    indices: i64[E]
    offsets: i64[S]
    check(bags <= S, "each bag needs an offset")
    values: T[bags, D]
    winners: i64[bags, D]
    for s in grid(S):
        check_offsets(offsets, s, E)
    for b, d in grid(bags, D):
        start, stop = offsets[b], offsets[b + 1] if b + 1 < S else E
        best, winner, is_first = 0, V, True
        for e in range(start, stop):
            row = indices[e]
            if padding_idx is None or row != padding_idx:
                value = weight[row, d]
                if is_first | (value > best) | (isnan(value) & ~isnan(best)):
                    best, winner = value, row
                is_first = False
        values[b, d] = best
        winners[b, d] = winner

# This and the next are each other's derivatives. Both skip a pair with a negative row.
- func: _add_rows(Tensor source, Tensor from_rows, Tensor to_rows, Tensor factors, SymInt rows) -> Tensor
  kernel: |
    source: T[N, D]
    from_rows: i64[E]
    to_rows: i64[E]
    if T == f64:
        factors: f64[E]
    else:
        factors: f32[E]
    result: T[rows, D] = 0
    for e, d in grid(E, D):
        if from_rows[e] >= 0 and to_rows[e] >= 0:
            result[to_rows[e], d] += factors[e] * source[from_rows[e], d]

- func: _dot_rows(Tensor left, Tensor left_rows, Tensor right, Tensor right_rows) -> Tensor
  kernel: |
    left: T[M, D]
    left_rows: i64[E]
    right: T[N, D]
    right_rows: i64[E]
    result: T[E]
    for e in grid(E):
        i, j = left_rows[e], right_rows[e]
        result[e] = sum(left[i, d] * right[j, d] for d in range(D)) if i >= 0 and j >= 0 else 0
