# Products, means and extremes through an index tensor.
helpers: |
  # How many elements each one of `x` receives. Along an axis that `index` is expanded over,
  # one count serves all.
  def arrivals(x, dim, index):
      shape = x.shape
      for axis in range(min(x.dim(), index.dim())):
          is_shared = index.stride(axis) == 0 and index.size(axis) == shape[axis] > 0
          if is_shared and axis != axis_of(x, dim):
              index, shape[axis] = index.narrow(axis, 0, 1), 1
      one = index.new_ones((), dtype=i32)
      return scatter_add(zeros_as(one).expand(shape), dim, index, one.expand(index.shape))

  def scatter_mean(x, dim, index, src, include_self):
      counts = arrivals(x, dim, index)
      start = x if include_self else x.masked_fill(counts > 0, 0)
      counts = counts + 1 if include_self else counts.clamp_min(1)
      if not x.is_floating_point():
          return (scatter_add(start.long(), dim, index, src.long()) // counts).to(x.dtype)
      wide = wide_dtype(x)
      return (scatter_add(start.to(wide), dim, index, src.to(wide)) / counts).to(x.dtype)

  # The gradients of a maximum or a minimum, which its equal terms share.
  def tie_gradients(grad, result, x, dim, index, src, include_self):
      x_wins = x == result if include_self else (arrivals(x, dim, index) == 0).expand(x.shape)
      src_wins = src == _gather(result, dim, index)
      share = grad / scatter_add(x_wins.int(), dim, index, src_wins.int())
      return x_wins * share, src_wins * _gather(share, dim, index)

  # The gradients of a product, with no division by zero.
  def factor_gradients(grad, x, dim, index, src, include_self):
      start = x if include_self else x.masked_fill(arrivals(x, dim, index) > 0, 1)
      (start_rest, start_zeros, start_sum), (rest, zeros, zero_sum) = _split_zero(start), _split_zero(src)
      rest = grad * _scatter_reduce(start_rest, dim, index, rest, "prod", True)
      zeros = scatter_add(start_zeros, dim, index, zeros)
      zero_sum = scatter_add(start_sum, dim, index, zero_sum)
      for_x = _other_factors(start, rest, zeros, zero_sum)
      if not include_self:
          for_x = for_x.masked_fill(arrivals(x, dim, index) > 0, 0)
      def met(total):
          return _gather(total, dim, index)
      return for_x, _other_factors(src, met(rest), met(zeros), met(zero_sum))

ops:
- func: scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) -> Tensor
  doc: |
    As `scatter_add`, where `reduce` is "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element of `input` that receives anything is left out of its own
    reduction. A mean of integers rounds down. Equal extremes share the gradient evenly.
  types: {T: [bool, ints, floats]}
  autogen: [inplace, out]
  replaces: scatter_reduce
  inputs: |
    self: T[N, Z]
    dim = 0
    index: i64[E, Z] = below(N)
    src: T[E, Z]
    reduce = one_of("sum", "prod", "mean", "amax", "amin")
  composite: |
    check(
        reduce in ("sum", "prod", "mean", "amax", "amin", "max", "min"),
        f"reduce must be sum, prod, mean, amax or amin, not {reduce}",
    )
    check(reduce != "mean" or T != bool, "bools have no mean")
    check_same_dtype(src, self, "src")
    axis_of(self, dim)
    if index.numel() == 0:
        return self.clone()
    check_index_dtype(index, "index")
    if reduce == "sum":
        start = self if include_self else self.masked_fill(arrivals(self, dim, index) > 0, 0)
        return scatter_add(start, dim, index, src)
    if reduce == "mean":
        return scatter_mean(self, dim, index, src, include_self)
    check(max(src.dim(), 1) == max(index.dim(), 1), "index must have the rank of src")
    terms = src.view(-1) if src.dim() == 0 else src
    positions = index.view(-1) if index.dim() == 0 else index
    for axis, length in enumerate(positions.shape):
        check(length <= terms.size(axis), f"index {index.shape} must be no larger than src {src.shape}")
        if length < terms.size(axis):
            terms = terms.narrow(axis, 0, length)
    way = "prod" if reduce == "prod" else "amax" if reduce in ("amax", "max") else "amin"
    start = float_or_long(self.view(-1) if self.dim() == 0 else self)
    reduced = _scatter_reduce(start, dim, positions.long(), float_or_long(terms), way, include_self)
    return reduced.view(self.shape).to(T)

- func: index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True) -> Tensor
  doc: |
    Reduces slice `e` of `source` into slice `index[e]` of `input`, along `dim`.

    `reduce` is "prod", "mean", "amax" or "amin", by the rules of `scatter_reduce`.
  types: {T: [ints, floats]}
  autogen: [inplace, out]
  replaces: index_reduce
  inputs: |
    self: T[A, N]
    dim = 1
    index: i64[E] = below(N)
    source: T[A, E]
    reduce = one_of("prod", "mean", "amax", "amin")
  composite: |
    check(reduce in ("prod", "mean", "amax", "amin"), f"reduce must be prod, mean, amax or amin, not {reduce}")
    check(index.dim() <= 1, f"index must be a vector, but its shape is {index.shape}")
    check_index_dtype(index, "index")
    axis, shape = axis_of(self, dim), self.shape if self.dim() > 0 else [1]
    shape = shape[:axis] + [index.numel()] + shape[axis + 1:]
    terms = source.view(-1) if source.dim() == 0 else source
    check(terms.shape == shape, f"source must have the shape {shape}, not {source.shape}")
    spread = index.long().view(index.numel(), *[1] * (len(shape) - axis - 1)).expand(shape)
    return scatter_reduce(self, dim, spread, terms, reduce, include_self=include_self)

- func: _scatter_reduce(Tensor self, int dim, Tensor index, Tensor src, str reduce, bool include_self) -> Tensor
  types: {T: [i64, floats]}
  static: {reduce: [prod, amax, amin]}
  kernel: |
    self: T[*SA, N @ dim, *SZ]
    index: i64[*A, E @ dim, *Z]
    src: T[*A, E, *Z]
    check(A <= SA and Z <= SZ, "index must have the input's rank, and be no larger but along dim")
    result: T[*SA, N, *SZ] = self
    if not include_self:
        least, most = (-(2**63), 2**63 - 1) if is_int(T) else (-inf, inf)
        for a, e, z in grid(A, E, Z):
            result[a, index[a, e, z], z] = 1 if reduce == "prod" else least if reduce == "amax" else most
    for a, e, z in grid(A, E, Z):
        at = index[a, e, z]
        if reduce == "prod":
            result[a, at, z] *= src[a, e, z]
        elif reduce == "amax":
            result[a, at, z] = max(result[a, at, z], src[a, e, z])
        else:
            result[a, at, z] = min(result[a, at, z], src[a, e, z])

# A product is kept as that of its other factors, the number of its zeros, and their sum. That
# sum is zero, but it has the slope of a lone zero, which a second derivative needs.
- func: _split_zero(Tensor self) -> (Tensor rest, Tensor zeros, Tensor zero_sum)
  pointwise: |
    return (1, 1, self) if self == 0 else (self, 0, 0)

# A factor cannot leave zero while `zeros` stays, so finite differences say nothing there.
- func: _other_factors(Tensor factor, Tensor rest, Tensor zeros, Tensor zero_sum) -> Tensor
  inputs: |
    factor = one_of(between(-2, -0.5), between(0.5, 2))
    zeros = one_of(0, 1, 2, 3)
  pointwise: |
    if factor == 0:
        return rest if zeros == 1 else rest * (zero_sum - factor) if zeros == 2 else 0
    return rest / factor if zeros == 0 else rest / factor * zero_sum if zeros == 1 else 0
