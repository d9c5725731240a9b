# Reads and sums through an index tensor.
helpers: |
  def extended(x, shape):
      for axis in range(min(x.dim(), len(shape))):
          if x.size(axis) != shape[axis]:
              rest = list(x.shape)
              rest[axis] = shape[axis] - x.size(axis)
              x = torch.cat([x, x.new_zeros(rest)], axis)
      return x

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
    axis_of(self, dim)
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
  inputs: |
    self: I[E] = below(9)
    weights: f32[E]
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
