# Averages and maxima of windows, and putting maxima back.
helpers: |
  # The positions that one of `outputs` even shares of an axis touches.
  def share_of(position, length, outputs):
      return position * length // outputs, ((position + 1) * length + outputs - 1) // outputs

  def count_windows(length, size, stride, padding, dilation, ceil_mode):
      check(size > 0, "kernel_size must be greater than 0")
      check(stride > 0, "stride must be greater than 0")
      check(dilation > 0, "dilation must be greater than 0")
      check(0 <= padding <= size // 2, "padding must be from 0 to half of kernel_size")
      room = length + 2 * padding - dilation * (size - 1) - 1
      count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
      # No window starts in the far padding.
      count -= 1 if ceil_mode and (count - 1) * stride >= length + padding else 0
      check(count > 0, "the padded input is smaller than a window")
      return count

  # Where a window of fractional pooling starts. The last one ends with the axis.
  def fractional_start(position, sample, length, outputs, size):
      step = (length - size) / max(outputs - 1, 1)
      start = i32(trunc((position + sample) * step) - trunc(sample * step))
      return start if position < outputs - 1 else i32(length - size)

  # As in torch, the first of equals wins, but the last NaN.
  def takes_over(value, best, is_first):
      return is_first | (value > best) | (value != value)

  # The rest work on whole tensors.

  # An axis at a time. The dense one comes last, when the least is left.
  def adaptive_means(x, output_size, rank):
      depth, height, width = three_axes(output_size, rank)
      y = _adaptive_mean(as_volumes(x, rank), height)
      if rank == 3:
          y = _adaptive_mean(y.transpose(2, 3), depth).transpose(2, 3)
      return from_volumes(_adaptive_mean(y.mT, width).mT.to(x.dtype), x, rank)

  def with_winners(pair, x, rank):
      values, indices = pair
      return from_volumes(values, x, rank).to(x.dtype), from_volumes(indices, x, rank)

  def fractional_pool(x, kernel_size, output_size, samples, order):
      rank, volumes = len(order), as_volumes(x, len(order))
      check_same_dtype(samples, x, "random_samples")
      batch, channels = volumes.shape[:2]
      check(
          samples.dim() == 3 and samples.size(0) >= batch and samples.shape[1:] == [channels, rank],
          f"random_samples must have the shape {[batch, channels, rank]}, not {samples.shape}",
      )
      along = [samples[:batch, :, axis] for axis in order]
      sizes, outputs = three_axes(kernel_size, rank), three_axes(output_size, rank)
      pair = _fractional_max_pool(volumes.contiguous(), sizes, outputs, along[0], along[-2], along[-1])
      return with_winners(pair, x, rank)

  def unpool(x, indices, output_size, rank):
      check(len(output_size) == rank, f"output_size must have {rank} items, not {output_size}")
      check(min(output_size) >= 0, f"output_size must not be negative, but is {output_size}")
      check(indices.shape == x.shape, f"indices must have the shape {x.shape}, not {indices.shape}")
      planes, positions = as_volumes(x, rank).flatten(2), as_volumes(indices, rank).flatten(2)
      spread = _max_unpool(planes, positions, prod(output_size))
      return in_format_of(spread.view(*x.shape[:-rank], *output_size), x, rank)

ops:
- &adaptive
  func: adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor
  doc: |
    The means of windows that divide the last two axes into `output_size` parts.

    Window `o` of `O` runs from `floor(o * L / O)` up to `ceil((o + 1) * L / O)`. The input is
    (N, C, H, W) or (C, H, W).
  types: {T: floats}
  autogen: [out]
  reference: torch.nn.functional.adaptive_avg_pool2d(self, output_size)
  replaces: _adaptive_avg_pool2d
  inputs: &image |
    self: T[N, C, H, W]
    output_size = [between(1, 4)] * 2
  composite: return adaptive_means(self, output_size, 2)

- <<: *adaptive
  func: adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor
  doc: As `adaptive_avg_pool2d`, for the last three axes.
  reference: torch.nn.functional.adaptive_avg_pool3d(self, output_size)
  replaces: _adaptive_avg_pool3d
  inputs: &volume |
    self: T[N, C, D, H, W]
    output_size = [between(1, 3)] * 3
  composite: return adaptive_means(self, output_size, 3)

- func: _adaptive_mean(Tensor self, SymInt OH) -> Tensor
  layout: {result: self}
  kernel: |
    self: T[N, C, D, H, W]
    check(H > 0, "a pooled axis must not be empty")
    if T == f64:
        result: f64[N, C, D, OH, W]
    else:
        result: f32[N, C, D, OH, W]
    for n, c, d, h, w in grid(N, C, D, OH, W):
        start, stop = share_of(h, H, OH)
        result[n, c, d, h, w] = sum(self[n, c, d, y, w] for y in range(start, stop)) / (stop - start)

- <<: *adaptive
  func: adaptive_max_pool2d(Tensor self, int[2] output_size) -> (Tensor, Tensor)
  doc: |
    The maxima of the windows of `adaptive_avg_pool2d`, and their positions in the plane.

    The first of equals wins, and a NaN wins over all.
  reference: torch.nn.functional.adaptive_max_pool2d(self, output_size, return_indices=True)
  replaces: adaptive_max_pool2d
  composite: |
    return with_winners(_adaptive_max_pool(as_volumes(self, 2), three_axes(output_size, 2)), self, 2)

- <<: *adaptive
  func: adaptive_max_pool3d(Tensor self, int[3] output_size) -> (Tensor, Tensor)
  doc: As `adaptive_max_pool2d`, for the last three axes.
  reference: torch.nn.functional.adaptive_max_pool3d(self, output_size, return_indices=True)
  replaces: adaptive_max_pool3d
  inputs: *volume
  composite: return with_winners(_adaptive_max_pool(as_volumes(self, 3), output_size), self, 3)

- func: _adaptive_max_pool(Tensor self, int[3] output_size) -> (Tensor values, Tensor indices)
  layout: {values: self, indices: self}
  kernel: |
    self: T[N, C, D, H, W]
    OD, OH, OW = output_size
    check(C > 0 and D > 0 and H > 0 and W > 0, "only the batch may be empty")
    values: T[N, C, OD, OH, OW]
    indices: i64[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        best, winner, is_first = -inf, -1, True
        for z in range(*share_of(d, D, OD)):
            for y in range(*share_of(h, H, OH)):
                for x in range(*share_of(w, W, OW)):
                    if takes_over(self[n, c, z, y, x], best, is_first):
                        best, winner = self[n, c, z, y, x], (z * H + y) * W + x
                    is_first = False
        values[n, c, d, h, w], indices[n, c, d, h, w] = best, winner

- func: avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
  doc: |
    The means of sliding windows over the last three axes of an (N, C, D, H, W) or (C, D, H, W)
    tensor.

    The padding is zeros. A sum is divided by `divisor_override`, or else by its window's size,
    with or without the padding. int64 rounds toward zero.
  types: {T: [i64, floats]}
  autogen: [out]
  reference: |
    torch.nn.functional.avg_pool3d(
        self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
  replaces: avg_pool3d
  inputs: |
    self: T[N, C, D, H, W]
    kernel_size = [between(2, 3), 2, 2]
    stride = one_of([], [1, 2, 1])
    padding = [between(0, 1)] * 3
  composite: |
    divisor = 0
    if divisor_override is not None:
        check(divisor_override != 0, "divisor_override must not be zero")
        divisor = divisor_override
    steps = kernel_size if len(stride) == 0 else stride
    means = _avg_pool(as_volumes(self, 3), kernel_size, steps, padding, ceil_mode, count_include_pad, divisor)
    return from_volumes(means, self, 3)

- func: _avg_pool(Tensor self, int[3] kernel_size, int[3] stride, int[3] padding, bool ceil_mode, bool count_include_pad, int divisor) -> Tensor
  types: {T: [i64, floats]}
  layout: {result: self}
  kernel: |
    self: T[N, C, D, H, W]
    (KD, KH, KW), (SD, SH, SW), (PD, PH, PW) = kernel_size, stride, padding
    check(C > 0, "only the batch may be empty")
    check(KD <= D and KH <= H and KW <= W, "the input is smaller than kernel_size")
    OD = count_windows(D, KD, SD, PD, 1, ceil_mode)
    OH = count_windows(H, KH, SH, PH, 1, ceil_mode)
    OW = count_windows(W, KW, SW, PW, 1, ceil_mode)
    result: T[N, C, OD, OH, OW]
    def counted(start, size, length, pad):
        margin = pad if count_include_pad else 0
        return min(start + size, length + margin) - max(start, -margin)
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        z, y, x = d * SD - PD, h * SH - PH, w * SW - PW
        total = sum(
            self[n, c, z + i, y + j, x + k]
            for i in range(KD) for j in range(KH) for k in range(KW)
            if 0 <= z + i < D and 0 <= y + j < H and 0 <= x + k < W
        )
        count = divisor
        if divisor == 0:
            count = counted(z, KD, D, PD) * counted(y, KH, H, PH) * counted(x, KW, W, PW)
        if is_int(T):
            result[n, c, d, h, w] = (total - fmod(total, count)) // count
        else:
            result[n, c, d, h, w] = total / count

- func: max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)
  doc: |
    The maxima of sliding windows over the last three axes of an (N, C, D, H, W) or (C, D, H, W)
    tensor, and their positions in the volume.

    The padding never wins. The first of equals does, and a NaN wins over all.
  types: {T: [ints, floats]}
  autogen: [out]
  reference: |
    torch.nn.functional.max_pool3d(self, kernel_size, stride, padding, dilation, ceil_mode, True)
  replaces: max_pool3d_with_indices
  inputs: &dilated |
    self: T[N, C, D, H, W]
    kernel_size = [between(2, 3), 2, 2]
    stride = one_of([], [1, 2, 1])
    padding = [between(0, 1), 0, 1]
    dilation = [1, between(1, 2), 1]
  composite: |
    volumes, steps = float_or_long(as_volumes(self, 3)), kernel_size if len(stride) == 0 else stride
    return with_winners(_max_pool(volumes, kernel_size, steps, padding, dilation, ceil_mode), self, 3)

- func: max_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> Tensor
  doc: The maxima that `max_pool3d_with_indices` gives.
  types: {T: [ints, floats]}
  reference: torch.max_pool3d(self, kernel_size, stride, padding, dilation, ceil_mode)
  replaces: max_pool3d
  inputs: *dilated
  composite: return max_pool3d_with_indices(self, kernel_size, stride, padding, dilation, ceil_mode)[0]

- func: _max_pool(Tensor self, int[3] kernel_size, int[3] stride, int[3] padding, int[3] dilation, bool ceil_mode) -> (Tensor values, Tensor indices)
  types: {T: [i64, floats]}
  layout: {values: self, indices: self}
  kernel: |
    self: T[N, C, D, H, W]
    (KD, KH, KW), (SD, SH, SW) = kernel_size, stride
    (PD, PH, PW), (GD, GH, GW) = padding, dilation
    check(C > 0 and D > 0 and H > 0 and W > 0, "only the batch may be empty")
    OD = count_windows(D, KD, SD, PD, GD, ceil_mode)
    OH = count_windows(H, KH, SH, PH, GH, ceil_mode)
    OW = count_windows(W, KW, SW, PW, GW, ceil_mode)
    values: T[N, C, OD, OH, OW]
    indices: i64[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        best, winner, is_first = -(2**63) if is_int(T) else -inf, -1, True
        for i in range(KD):
            for j in range(KH):
                for k in range(KW):
                    z, y, x = d * SD - PD + i * GD, h * SH - PH + j * GH, w * SW - PW + k * GW
                    if 0 <= z < D and 0 <= y < H and 0 <= x < W:
                        if takes_over(self[n, c, z, y, x], best, is_first):
                            best, winner = self[n, c, z, y, x], (z * H + y) * W + x
                        is_first = False
        values[n, c, d, h, w], indices[n, c, d, h, w] = best, winner

- func: fractional_max_pool2d(Tensor self, int[2] kernel_size, int[2] output_size, Tensor random_samples) -> (Tensor, Tensor)
  doc: |
    The maxima of `output_size` windows at uneven steps, and their positions in the plane.

    The input is (N, C, H, W) or (C, H, W). `random_samples` is (N, C, 2), from 0 up to 1, and
    shifts each plane's steps along W and along H.
  types: {T: floats}
  autogen: [out]
  reference: torch._C._nn.fractional_max_pool2d(self, kernel_size, output_size, random_samples)
  replaces: fractional_max_pool2d
  inputs: |
    self: T[N, C, H, W]
    kernel_size = [between(1, 2)] * 2
    output_size = [between(1, 2)] * 2
    random_samples: T[N, C, 2] = one_of(0.125, 0.625)
  composite: return fractional_pool(self, kernel_size, output_size, random_samples, [1, 0])

- func: fractional_max_pool3d(Tensor self, int[3] kernel_size, int[3] output_size, Tensor random_samples) -> (Tensor, Tensor)
  doc: |
    As `fractional_max_pool2d`, for the last three axes. `random_samples` is (N, C, 3), for D, H
    and W.
  types: {T: floats}
  autogen: [out]
  reference: torch._C._nn.fractional_max_pool3d(self, kernel_size, output_size, random_samples)
  replaces: fractional_max_pool3d
  inputs: |
    self: T[N, C, 4, H, 5]
    kernel_size = [2, 1, 2]
    output_size = [2, 1, between(1, 3)]
    random_samples: T[N, C, 3] = one_of(0.125, 0.625)
  composite: |
    for length, size, outputs in zip(self.shape[-3:], kernel_size, output_size):
        check(outputs + size <= length, f"kernel_size {kernel_size} is too large for {self.shape}")
    return fractional_pool(self, kernel_size, output_size, random_samples, [0, 1, 2])

# Each channel has windows of its own, so nothing is gained where the channels are last.
- func: _fractional_max_pool(Tensor self, int[3] kernel_size, int[3] output_size, Tensor samples_d, Tensor samples_h, Tensor samples_w) -> (Tensor values, Tensor indices)
  inputs: |
    kernel_size = [between(1, 2)] * 3
    output_size = [1, 2, 2]
    samples_d = one_of(0.125, 0.625)
    samples_h = one_of(0.125, 0.625)
    samples_w = one_of(0.125, 0.625)
  kernel: |
    self: T[N, C, D, H, W]
    samples_d: T[N, C]
    samples_h: T[N, C]
    samples_w: T[N, C]
    (KD, KH, KW), (OD, OH, OW) = kernel_size, output_size
    check(C > 0, "only the batch may be empty")
    for length, size, outputs in zip((D, H, W), kernel_size, output_size):
        check(size > 0, "kernel_size must be greater than 0")
        check(length < 2**31, "a pooled axis must be shorter than 2**31")
        check(outputs + size - 1 <= length, "kernel_size and output_size are too large for the input")
    values: T[N, C, OD, OH, OW]
    indices: i64[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        z = fractional_start(d, samples_d[n, c], D, OD, KD)
        y = fractional_start(h, samples_h[n, c], H, OH, KH)
        x = fractional_start(w, samples_w[n, c], W, OW, KW)
        best, offset, is_first = -inf, 0, True
        for i in range(KD):
            for j in range(KH):
                for k in range(KW):
                    if takes_over(self[n, c, z + i, y + j, x + k], best, is_first):
                        best, offset = self[n, c, z + i, y + j, x + k], (i * H + j) * W + k
                    is_first = False
        values[n, c, d, h, w], indices[n, c, d, h, w] = best, (i64(z) * H + y) * W + x + offset

- func: max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor
  doc: |
    Planes of zeros, with each element of `input` at the position that `indices` gives.

    Where a position repeats, the last element stays, and only that one has a gradient.
  types: {T: floats}
  autogen: [out]
  replaces: max_unpool2d
  inputs: |
    self: T[N, C, H, W]
    indices: i64[N, C, H, W] = below(12)
    output_size = [3, between(4, 5)]
  composite: return unpool(self, indices, output_size, 2)

- func: max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, int[3] padding) -> Tensor
  doc: As `max_unpool2d`, for volumes. As in torch, `stride` and `padding` change nothing.
  types: {T: floats}
  autogen: [out]
  replaces: max_unpool3d
  inputs: |
    self: T[N, C, D, H, W]
    indices: i64[N, C, D, H, W] = below(24)
    output_size = [2, 3, between(4, 5)]
    stride = [2, 2, 2]
  composite: |
    check(len(stride) == 3 and min(stride) > 0, f"stride must be three positive sizes, not {stride}")
    return unpool(self, indices, output_size, 3)

- func: _max_unpool(Tensor self, Tensor indices, SymInt length) -> Tensor
  layout: {result: self}
  kernel: |
    self: T[N, C, E]
    indices: i64[N, C, E]
    check(C > 0 and E > 0, "only the batch may be empty")
    result: T[N, C, length] = 0
    for n, c, e in grid(N, C, E):
        result[n, c, indices[n, c, e]] = self[n, c, e]
