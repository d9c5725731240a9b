# Running sums, histograms and medians.
helpers: |
  # The least integer from `low` to `high` of which `holds` is true. It must be true of `high`.
  def bisect(low, high, holds):
      while low < high:
          middle = (low >> 1) + (high >> 1) + (low & high & 1)
          if holds(middle):
              high = middle
          else:
              low = middle + 1
      return low

  def median_along(x, dim, keepdim, skips_nan):
      axis = axis_of(x, dim)
      if x.dim() == 0:
          return x.clone(), x.new_zeros((), dtype=i64)
      check(x.size(axis) > 0, f"dimension {dim} must not be empty")
      keys = x if x.dtype == i64 else _long_key(x) if x.dtype == f64 else _int_key(x)
      nan_key = 2**63 - 1 if x.dtype == f64 else 2**31 - 1 if x.is_floating_point() else 0
      indices = _median_position(keys, axis, nan_key, skips_nan).unsqueeze(axis)
      values = _gather(x, axis, indices)
      return (values, indices) if keepdim else (values.squeeze(axis), indices.squeeze(axis))

ops:
- func: cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
  doc: |
    The running sums along `dim`, of the input as `dtype`.

    With no `dtype`, integers and bools give int64. Halves and float32 are summed in float32.
  types: {T: [bool, ints, floats]}
  autogen: [inplace, out]
  reference: torch.cumsum(self, dim, dtype=dtype)
  replaces: cumsum
  inputs: dtype = None
  composite: |
    if dtype is None:
        return _cumsum(float_or_long(self), dim)
    check(dtype != bool, "bools have no running sum")
    return _cumsum(float_or_long(self.to(dtype)), dim).to(dtype)

- func: _cumsum(Tensor self, int dim) -> Tensor
  types: {T: [i64, floats]}
  kernel: |
    self: T[*A, N @ dim, *Z]
    result: T[*A, N, *Z]
    for a, z in grid(A, Z):
        total = 0
        for n in scan(N):
            total += self[a, n, z]
            result[a, n, z] = total

- func: histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor
  doc: |
    How many elements fall in each of `bins` equal parts of the range from `min` to `max`.

    If the two are equal, the range is the input's own. Elements outside it, and NaN, are not
    counted. The counts are exact until they are converted to the input's dtype.
  types: {T: [ints, floats]}
  autogen: [out]
  grad_order: 0
  replaces: histc
  inputs: |
    self: T[N, Z] = between(0, 9)
    bins = between(1, 9)
    min = 0
    max = one_of(0, 7)
  composite: |
    values = self if self.is_floating_point() else self.double()
    return _histogram(values.detach(), bins, float(min), float(max)).to(T)

- func: _histogram(Tensor self, int bins, float low, float high) -> Tensor
  inputs: |
    self = between(0, 9)
    low = 0.0
    high = one_of(0.0, 7.0)
  kernel: |
    self: T[*A]
    check(bins > 0, "bins must be greater than 0")
    check(low <= high, "max must not be less than min")
    result: i64[bins] = 0
    is_open = low == high and prod(A) > 0
    least = min((self[a] for a in grid(A) if is_open), default=low)
    most = max((self[a] for a in grid(A) if is_open), default=high)
    margin = 1 if least == most else 0
    start, stop = least - margin, most + margin
    check(isfinite(start) and isfinite(stop), "the range must be finite")
    for a in grid(A):
        if start <= self[a] <= stop:
            result[min(i64((self[a] - start) * bins / (stop - start)), bins - 1)] += 1

- func: median.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
  doc: |
    The lower median along `dim`, and its position.

    Equal elements rank in the order of their positions. A row with a NaN gives its first NaN.
  types: {T: [ints, floats]}
  autogen: [out]
  reference: torch.median(self, dim, keepdim)
  replaces: median
  composite: return median_along(self, dim, keepdim, False)

- func: nanmedian.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
  doc: As `median`, of the elements that are not NaN. A row that has none gives its first element.
  types: {T: [ints, floats]}
  autogen: [out]
  replaces: nanmedian
  composite: return median_along(self, dim, keepdim, True)

# Integers in the order of the input. A NaN's is the largest of its type.
- func: _int_key(Tensor self) -> Tensor
  types: {T: [u8, i8, i16, i32, f16, bf16, f32]}
  pointwise: |
    result: i32
    if is_int(T):
        return i32(self)
    # Bits that are always zero would only lengthen the search.
    size = bitcast(f32(abs(self)), i32) >> (16 if T == bf16 else 13 if T == f16 else 0)
    return i32(2**31 - 1) if isnan(self) else -size if self < 0 else size

- func: _long_key(Tensor self) -> Tensor
  types: {T: f64}
  pointwise: |
    result: i64
    size = bitcast(abs(self), i64)
    return 2**63 - 1 if isnan(self) else -size if self < 0 else size

# A `nan_key` of 0 says that there is none.
- func: _median_position(Tensor keys, int dim, int nan_key, bool skips_nan) -> Tensor
  types: {T: [i32, i64]}
  inputs: nan_key = 0
  kernel: |
    keys: T[*A, N @ dim, *Z]
    check(N > 0, "a row must not be empty")
    result: i64[*A, *Z]
    for a, z in grid(A, Z):
        nans = sum(1 for n in range(N) if nan_key != 0 and keys[a, n, z] == T(nan_key))
        rank = (N - nans - 1) // 2 if nans == 0 or (skips_nan and nans < N) else N - nans
        def is_past(key):
            return sum(1 for n in range(N) if keys[a, n, z] <= key) > rank
        least, most = min(keys[a, n, z] for n in range(N)), max(keys[a, n, z] for n in range(N))
        middle = bisect(least, most, is_past)
        below = sum(1 for n in range(N) if keys[a, n, z] < middle)
        def is_reached(position):
            return below + sum(1 for n in range(N) if n <= position and keys[a, n, z] == middle) > rank
        first = min((n for n in range(N) if keys[a, n, z] == middle), default=0)
        result[a, z] = bisect(first, first if below == rank else N - 1, is_reached)
