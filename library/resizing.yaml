# Resizing by linear and cubic interpolation. Positions are computed as torch's CPU does, in
# float32 unless the tensor is float64.
helpers: |
  # The input's length for each unit of the output's, as a `real`.
  def resize_step(length, outputs, align_corners, scale, real):
      if align_corners:
          return real(length - 1) / real(outputs - 1) if outputs > 1 else real(0)
      if scale is not None and scale > 0:
          return real(1 / f64(scale))
      return real(length) / real(outputs)

  # Where in the input an output lies, with the pixels' centres at the integers.
  def resize_source(position, step, align_corners):
      return step * position if align_corners else step * (position + 0.5) - 0.5

  # The pixel at or before a position, and how far past it the position is.
  def split_position(position, length):
      pixel = min(i64(floor(position)), length - 1)
      return pixel, min(position - pixel, 1)

  # Each tap is a position and its weight.
  def linear_taps(position, length, outputs, align_corners, scale):
      step = resize_step(length, outputs, align_corners, scale, type(length / outputs))
      source = resize_source(position, 1 if length == outputs else step, align_corners)
      low, past = split_position(max(source, 0), length)
      return (low, 1 - past), (min(low + 1, length - 1), past)

  def cubic_tap(position, tap, length, outputs, align_corners, scale):
      step = resize_step(length, outputs, align_corners, scale, type(length / outputs))
      low, past = split_position(resize_source(position, step, align_corners), length)
      return min(max(low + tap - 1, 0), length - 1), cubic_filter(past - (tap - 1), -0.75)

  # Keys's cubic convolution kernel, whose slope at 1 is `slope`.
  def cubic_filter(offset, slope):
      t = abs(offset)
      if t <= 1:
          return ((slope + 2) * t - (slope + 3)) * t * t + 1
      return slope * (t - 1) * (t - 2) * (t - 2) if t < 2 else 0

  def resize_filter(offset, is_cubic, slope):
      return cubic_filter(offset, slope) if is_cubic else max(1 - abs(offset), 0)

  # With antialiasing, the filter stretches to cover all that is shrunk into one output.
  def smoothed_window(position, step, length, is_cubic):
      center, reach = step * (position + 0.5), max(step, 1) * (2 if is_cubic else 1)
      return max(i64(center - reach + 0.5), 0), min(i64(center + reach + 0.5), length)

  def smoothed_weight(position, source, step, is_cubic):
      offset = (source - step * (position + 0.5) + 0.5) * (1 / max(step, 1))
      return resize_filter(offset, is_cubic, -0.5)

  # The rest work on whole tensors.

  def resize_by_axis(x, output_size, align_corners, scales_h, scales_w, is_cubic, antialias):
      def along_height(y, outputs, scale):
          if T == u8:
              return _resize_bytes(y, outputs, align_corners, scale, is_cubic, antialias)
          return _resize_smoothly(y, outputs, align_corners, scale, is_cubic)
      check(x.dim() == 4, f"the input must be 4-D, but its shape is {x.shape}")
      check(x.size(1) > 0, "the input must have a channel")
      check(min(x.shape[2:] + output_size) > 0, "input and output sizes must be greater than 0")
      height, width = output_size
      y = x if width == x.size(3) else along_height(x.mT, width, scales_w).mT
      return in_format_of(y if height == x.size(2) else along_height(y, height, scales_h), x, 2)

ops:
- func: upsample_linear1d(Tensor self, SymInt[1] output_size, bool align_corners, float? scales=None) -> Tensor
  doc: |
    Resizes the last axis of an (N, C, W) tensor, by linear interpolation.

    With `align_corners`, the first and last pixels' centres meet. Otherwise the outer edges do,
    or, given a positive scale, the left edge does and each pixel grows by that factor.
  autogen: [out]
  reference: torch.ops.aten.upsample_linear1d(self, output_size, align_corners, scales)
  replaces: upsample_linear1d
  kernel: |
    self: T[N, C, W]
    OW, = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((W,), output_size)
    result: T[N, C, OW]
    for n, c, w in grid(N, C, OW):
        result[n, c, w] = sum(a * self[n, c, x] for x, a in linear_taps(w, W, OW, align_corners, scales))

- &image
  func: upsample_bilinear2d(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: |
    Resizes the last two axes of an (N, C, H, W) tensor, each as `upsample_linear1d` does.

    uint8 is resized along W and then along H, in fixed point, as torch and Pillow do.
  types: {T: [u8, floats]}
  autogen: [out]
  reference: torch.ops.aten.upsample_bilinear2d(self, output_size, align_corners, scales_h, scales_w)
  replaces: upsample_bilinear2d
  inputs: |
    self: T[N, C, H, W]
    output_size = [between(1, 6), between(2, 6)]
    scales_h = None
    scales_w = None
  composite: |
    if T == u8:
        return resize_by_axis(self, output_size, align_corners, scales_h, scales_w, False, False)
    return in_format_of(_bilinear(self, output_size, align_corners, scales_h, scales_w), self, 2)

- func: _bilinear(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h, float? scales_w) -> Tensor
  layout: {result: self}
  kernel: |
    self: T[N, C, H, W]
    OH, OW = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((H, W), output_size)
    result: T[N, C, OH, OW]
    for n, c, h, w in grid(N, C, OH, OW):
        rows = linear_taps(h, H, OH, align_corners, scales_h)
        columns = linear_taps(w, W, OW, align_corners, scales_w)
        result[n, c, h, w] = sum(a * sum(b * self[n, c, y, x] for x, b in columns) for y, a in rows)

- func: upsample_trilinear3d(Tensor self, SymInt[3] output_size, bool align_corners, float? scales_d=None, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: Resizes the last three axes of an (N, C, D, H, W) tensor, each as `upsample_linear1d` does.
  autogen: [out]
  layout: {result: self}
  reference: |
    torch.ops.aten.upsample_trilinear3d(self, output_size, align_corners, scales_d, scales_h, scales_w)
  replaces: upsample_trilinear3d
  kernel: |
    self: T[N, C, D, H, W]
    OD, OH, OW = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((D, H, W), output_size)
    result: T[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        planes = linear_taps(d, D, OD, align_corners, scales_d)
        rows = linear_taps(h, H, OH, align_corners, scales_h)
        columns = linear_taps(w, W, OW, align_corners, scales_w)
        result[n, c, d, h, w] = sum(
            p * sum(a * sum(b * self[n, c, z, y, x] for x, b in columns) for y, a in rows)
            for z, p in planes
        )

- <<: *image
  func: upsample_bicubic2d(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: |
    As `upsample_bilinear2d`, by cubic convolution with a = -0.75. The edge pixels are repeated.
  reference: torch.ops.aten.upsample_bicubic2d(self, output_size, align_corners, scales_h, scales_w)
  replaces: upsample_bicubic2d
  composite: |
    if T == u8:
        return resize_by_axis(self, output_size, align_corners, scales_h, scales_w, True, False)
    return in_format_of(_bicubic(self, output_size, align_corners, scales_h, scales_w), self, 2)

- func: _bicubic(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h, float? scales_w) -> Tensor
  layout: {result: self}
  kernel: |
    self: T[N, C, H, W]
    OH, OW = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((H, W), output_size)
    result: T[N, C, OH, OW]
    for n, c, h, w in grid(N, C, OH, OW):
        total = 0.0
        for i in range(4):
            y, a = cubic_tap(h, i, H, OH, align_corners, scales_h)
            for j in range(4):
                x, b = cubic_tap(w, j, W, OW, align_corners, scales_w)
                total += a * b * self[n, c, y, x]
        result[n, c, h, w] = total

- <<: *image
  func: upsample_bilinear2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: |
    As `upsample_bilinear2d`, with antialiasing: in shrinking, the filter widens to cover all pixels.

    It resizes along W and then along H, and rounds to the input's dtype in between.
  reference: torch.ops.aten._upsample_bilinear2d_aa(self, output_size, align_corners, scales_h, scales_w)
  replaces: _upsample_bilinear2d_aa
  composite: return resize_by_axis(self, output_size, align_corners, scales_h, scales_w, False, True)

- <<: *image
  func: upsample_bicubic2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: As `upsample_bilinear2d_aa`, by cubic convolution with a = -0.5.
  reference: torch.ops.aten._upsample_bicubic2d_aa(self, output_size, align_corners, scales_h, scales_w)
  replaces: _upsample_bicubic2d_aa
  composite: return resize_by_axis(self, output_size, align_corners, scales_h, scales_w, True, True)

- func: _resize_smoothly(Tensor self, SymInt OH, bool align_corners, float? scale, bool is_cubic) -> Tensor
  layout: {result: self}
  kernel: |
    self: T[N, C, H, W]
    check_lengths((H,), (OH,))
    result: T[N, C, OH, W]
    step = resize_step(H, OH, align_corners, scale, type(H / OH))
    for n, c, h, w in grid(N, C, OH, W):
        start, stop = smoothed_window(h, step, H, is_cubic)
        mass = sum(smoothed_weight(h, y, step, is_cubic) for y in range(start, stop))
        result[n, c, h, w] = sum(
            smoothed_weight(h, y, step, is_cubic) / (mass if mass != 0 else 1) * self[n, c, y, w]
            for y in range(start, stop)
        )

- func: _resize_bytes(Tensor self, SymInt OH, bool align_corners, float? scale, bool is_cubic, bool antialias) -> Tensor
  types: {T: u8}
  layout: {result: self}
  inputs: scale = one_of(None, 0.5, 2.0)
  kernel: |
    self: u8[N, C, H, W]
    check_lengths((H,), (OH,))
    step, radius = resize_step(H, OH, align_corners, scale, f64), 2 if is_cubic else 1
    K = min(2 * i64(ceil(radius * max(step, 1))) + 1, 2 * H + 1) if antialias else 2 * radius
    weights: f64[OH, K] = 0
    starts: i64[OH]
    fixed: i32[OH, K]
    result: u8[N, C, OH, W]
    for h in grid(OH):
        if antialias:
            start, stop = smoothed_window(h, step, H, is_cubic)
            mass = sum(smoothed_weight(h, y, step, is_cubic) for y in range(start, stop))
            for k in range(min(stop - start, K)):
                weights[h, k] = smoothed_weight(h, start + k, step, is_cubic) / (mass if mass != 0 else 1)
        else:
            source = resize_source(h, step, align_corners)
            low, past = split_position(source if is_cubic else max(source, 0), H)
            start = max(low + 1 - radius, 0)
            for tap in range(1 - radius, 1 + radius):
                weights[h, min(max(low + tap, 0), H - 1) - start] += resize_filter(tap - past, is_cubic, -0.75)
        starts[h] = start
    # As many fractional bits as leave the largest weight within 16 bits.
    peak = max(weights[h, k] for h, k in grid(OH, K))
    bits = sum(1 for b in range(1, 23) if peak * (1 << b) + 0.5 < 2**15)
    for h, k in grid(OH, K):
        scaled = weights[h, k] * (1 << bits)
        fixed[h, k] = i32(scaled + copysign(0.5, scaled))
    for n, c, h, w in grid(N, C, OH, W):
        total = i32(1 << (bits - 1))
        for k in range(K):
            total += fixed[h, k] * self[n, c, min(starts[h] + k, H - 1), w]
        result[n, c, h, w] = min(max(total >> i32(bits), 0), 255)
