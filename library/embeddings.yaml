# Rows of a table, alone or in bags.
helpers: |
  def check_offsets(offsets, s, count):
      previous, offset = offsets[max(s - 1, 0)], offsets[s]
      check(s > 0 or offset == 0, "offsets must start at 0")
      check(previous <= offset, "offsets must not decrease")
      check(offset <= count, "offsets must not pass the number of indices")

  # The rest work on whole tensors.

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

  def count_bags(offsets, include_last_offset):
      check(offsets.dim() == 1, f"offsets must be 1-D, but its shape is {offsets.shape}")
      check_index_dtype(offsets, "offsets")
      bags = offsets.size(0) - (1 if include_last_offset else 0)
      check(bags >= 0, "with include_last_offset, offsets must not be empty")
      return bags

  # Checks a table and its indices, and counts the padding's row from the start.
  def padding_row(weight, indices, padding_idx):
      check(weight.dim() == 2, f"weight must be 2-D, but its shape is {weight.shape}")
      check_index_dtype(indices, "indices")
      if padding_idx is None:
          return None
      rows = weight.size(0)
      check(-rows <= padding_idx < rows, f"padding_idx {padding_idx} is out of range for {rows} rows")
      return padding_idx % rows

  def aten_bags(weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx):
      check(0 <= mode <= 2, f"mode must be 0, 1 or 2, not {mode}")
      check(1 <= indices.dim() <= 2, f"indices must be 1-D or 2-D, not {indices.shape}")
      check(mode != 2 or not sparse, "a sparse gradient does not go with the mode max")
      check(mode == 0 or per_sample_weights is None, "per_sample_weights needs the mode sum")
      rows, starts, bags = indices.flatten(), offsets.long(), count_bags(offsets, include_last_offset)
      padding, factors = padding_row(weight, indices, padding_idx), per_sample_weights
      if per_sample_weights is not None:
          factors = per_sample_weights.flatten()
      members, sizes = _bag_members(rows.long(), starts, bags, padding)
      if mode == 2:
          values, winners = _embedding_bag_max(weight, rows.long(), starts, bags, padding)
          winners = winners.masked_fill(winners == weight.size(0), 0)
      elif sparse:
          # Each listed row becomes a row of a table of its own, and -1 stands for the padding.
          skipped = -1 if padding is None else padding
          table = embedding(weight, rows, skipped, scale_grad_by_freq, True)
          own = positions_along(rows, 0).masked_fill(rows == skipped, -1)
          values = _embedding_bag_sum(table, own, starts, factors, bags, -1, mode == 1, False)
          winners = sizes.new_zeros(0)
      else:
          values = _embedding_bag_sum(weight, rows, starts, factors, bags, padding, mode == 1, scale_grad_by_freq)
          winners = sizes.new_zeros(0)
      dtype = torch.promote_types(indices.dtype, offsets.dtype)
      return values, members.to(dtype), sizes.to(dtype), winners.to(dtype)

ops:
- func: embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor
  doc: |
    The rows of the matrix `weight` that `indices` lists, in the shape of `indices`.

    The other arguments change only the gradient. Row `padding_idx` gets none, and a
    negative one names no row. `scale_grad_by_freq` divides each row's by the number of
    times that the row is listed. `sparse` makes it a sparse tensor.
  types: {T: [bool, ints, floats], I: [i32, i64]}
  autogen: [out]
  reference: torch.embedding(weight, indices, padding_idx, scale_grad_by_freq)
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
  inputs:
  - |
    weight: T[V, D]
    indices: i64[E] = below(V)
    offsets: i32[S] = rising(0, E)
    per_sample_weights: T[E]
  - |
    weight: T[V, D]
    indices: i32[B, L] = below(V)
    offsets = None
    per_sample_weights: T[B, L]
  composite: |
    check(mode in ("sum", "mean", "max"), f"mode must be sum, mean or max, not {mode}")
    padding, factors = padding_row(weight, indices, padding_idx), per_sample_weights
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
        starts, bags = offsets.long(), count_bags(offsets, include_last_offset)

    if mode == "max":
        check(not scale_grad_by_freq, "scale_grad_by_freq does not go with the mode max")
        return _embedding_bag_max(weight, indices.flatten().long(), starts, bags, padding)[0]
    return _embedding_bag_sum(
        weight, indices.flatten(), starts, factors, bags, padding, mode == "mean", scale_grad_by_freq
    )

- &aten_bag
  func: embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> (Tensor, Tensor, Tensor, Tensor)
  doc: |
    The same under ATen's schema, where `mode` is 0 for the sum, 1 for the mean or 2 for the max.

    `sparse` makes the gradient of `weight` a sparse tensor. After the bags come the bag of each
    index, the number of rows that each bag uses, and for the max, each element's winning row.
  types: {T: floats}
  replaces: embedding_bag
  inputs: |
    weight: T[V, D]
    indices: i64[E] = below(V)
    offsets: i64[S] = rising(0, E)
    scale_grad_by_freq = False
    mode = below(3)
    sparse = False
    per_sample_weights = None
  composite: |
    return aten_bags(
        weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx
    )

- <<: *aten_bag
  func: embedding_bag.aten(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False) -> (Tensor, Tensor, Tensor, Tensor)
  doc: The same, with no padding.
  composite: |
    return aten_bags(
        weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, None
    )

- func: _bag_members(Tensor indices, Tensor offsets, SymInt bags, SymInt? padding_idx) -> (Tensor members, Tensor sizes)
  types: {T: i64}
  kernel: |
    indices: i64[E]
    offsets: i64[S]
    check(bags <= S, "each bag needs an offset")
    members: i64[E]
    sizes: i64[bags]
    for e in grid(E):
        def ends_after(b):
            return offsets[b + 1] > e
        members[e] = bisect(0, S - 1, ends_after)
    for b in grid(bags):
        start, stop = offsets[b], offsets[b + 1] if b + 1 < S else E
        sizes[b] = stop - start
        if padding_idx is not None:
            sizes[b] = sum(1 for e in range(start, stop) if indices[e] != padding_idx)

- func: _embedding_bag_sum(Tensor weight, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt bags, SymInt? padding_idx, bool mean, bool scale_grad_by_freq) -> Tensor
  types: {T: floats, I: [i32, i64]}
  reference: |
    bag = torch.searchsorted(offsets, torch.arange(len(indices)), right=True) - 1
    used = (bag >= 0) & (bag < bags) & (indices != padding_idx)
    rows = torch.embedding(weight, indices[used], -1, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[used, None]
    total = weight.new_zeros(bags, weight.size(1)).index_add(0, bag[used], rows)
    total / bag[used].bincount(minlength=bags).clamp_min(1)[:, None] if mean else total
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
