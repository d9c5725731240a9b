# Resizing by nearest neighbour.
helpers: |
  # The relative error of a few roundings in f64.
  ROUNDING = 2.0**-50

  def nearest(position, length, outputs, scale):
      # The position of the input that one of the output reads.
      factor = f64(0) if scale is None else f64(scale)
      is_ratio = abs(factor * length - outputs) <= ROUNDING * f64(outputs)
      if factor > 0 and not is_ratio:
          # 33 / 1.1 is 29.999999999999996, only because 1.1 has been rounded.
          source = i64(floor(f64(position) / factor * (1 + ROUNDING)))
      else:
          # position * length // outputs, in two steps, so that no product overflows.
          high, low = (position >> 20) * length, (position & 0xFFFFF) * length
          source = (high // outputs << 20) + ((high % outputs << 20) + low) // outputs
      return max(min(source, length - 1), 0)

  def check_lengths(inputs, outputs):
      for length, resized in zip(inputs, outputs):
          check(length > 0 and resized > 0, "input and output sizes must be greater than 0")

ops:
- func: upsample_nearest1d(Tensor self, SymInt[1] output_size, float? scales=None) -> Tensor
  doc: |
    Resizes the last axis of an (N, C, W) tensor, by nearest neighbour.

    Position `o` of the result reads position `o * W // OW` or, given a positive scale
    other than `OW / W`, `min(floor(o / scale), W - 1)`. The scale's own rounding moves no
    position: at 1.1, position 33 reads 30. The result has the input's memory format.
    The gradient is the exact transpose, and has the same bits on every run.
  types: {T: [u8, floats]}
  autogen: [out]
  layout: {result: self}
  replaces: upsample_nearest1d
  kernel: |
    self: T[N, C, W]
    OW, = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((W,), output_size)
    result: T[N, C, OW]
    for n, c, w in grid(N, C, OW):
        from_w = nearest(w, W, OW, scales)
        result[n, c, w] = self[n, c, from_w]

- func: _upsample_nearest1d_backward(Tensor grad_output, SymInt[1] output_size, SymInt[3] input_size, float? scales=None) -> Tensor
  layout: {result: grad_output}
  kernel: |
    OW, = output_size
    N, C, W = input_size
    grad_output: T[N, C, OW]
    check_lengths((W,), output_size)
    result: T[N, C, W] = 0
    for n, c, w in grid(N, C, OW):
        from_w = nearest(w, W, OW, scales)
        result[n, c, from_w] += grad_output[n, c, w]

- func: upsample_nearest2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: |
    Resizes the last two axes of an (N, C, H, W) tensor, each as `upsample_nearest1d` does.
  types: {T: [u8, floats]}
  autogen: [out]
  layout: {result: self}
  replaces: upsample_nearest2d
  kernel: |
    self: T[N, C, H, W]
    OH, OW = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((H, W), output_size)
    result: T[N, C, OH, OW]
    for n, c, h, w in grid(N, C, OH, OW):
        from_h = nearest(h, H, OH, scales_h)
        from_w = nearest(w, W, OW, scales_w)
        result[n, c, h, w] = self[n, c, from_h, from_w]

- func: _upsample_nearest2d_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] input_size, float? scales_h=None, float? scales_w=None) -> Tensor
  layout: {result: grad_output}
  kernel: |
    OH, OW = output_size
    N, C, H, W = input_size
    grad_output: T[N, C, OH, OW]
    check_lengths((H, W), output_size)
    result: T[N, C, H, W] = 0
    for n, c, h, w in grid(N, C, OH, OW):
        from_h = nearest(h, H, OH, scales_h)
        from_w = nearest(w, W, OW, scales_w)
        result[n, c, from_h, from_w] += grad_output[n, c, h, w]

- func: upsample_nearest3d(Tensor self, SymInt[3] output_size, float? scales_d=None, float? scales_h=None, float? scales_w=None) -> Tensor
  doc: |
    Resizes the last three axes of an (N, C, D, H, W) tensor, each as `upsample_nearest1d`
    does.
  types: {T: [u8, floats]}
  autogen: [out]
  layout: {result: self}
  replaces: upsample_nearest3d
  kernel: |
    self: T[N, C, D, H, W]
    OD, OH, OW = output_size
    check(C > 0, "the input must have a channel")
    check_lengths((D, H, W), output_size)
    result: T[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        from_d = nearest(d, D, OD, scales_d)
        from_h = nearest(h, H, OH, scales_h)
        from_w = nearest(w, W, OW, scales_w)
        result[n, c, d, h, w] = self[n, c, from_d, from_h, from_w]

- func: _upsample_nearest3d_backward(Tensor grad_output, SymInt[3] output_size, SymInt[5] input_size, float? scales_d=None, float? scales_h=None, float? scales_w=None) -> Tensor
  layout: {result: grad_output}
  kernel: |
    OD, OH, OW = output_size
    N, C, D, H, W = input_size
    grad_output: T[N, C, OD, OH, OW]
    check_lengths((D, H, W), output_size)
    result: T[N, C, D, H, W] = 0
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        from_d = nearest(d, D, OD, scales_d)
        from_h = nearest(h, H, OH, scales_h)
        from_w = nearest(w, W, OW, scales_w)
        result[n, c, from_d, from_h, from_w] += grad_output[n, c, d, h, w]
