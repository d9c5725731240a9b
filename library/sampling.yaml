# Reading images and volumes at the places that a grid of coordinates gives.
helpers: |
  # ATen's numbers for the modes.
  NEAREST = 1
  ZEROS, REFLECTION = 0, 2

  # From -1 and 1 to pixels, whose centres are the integers.
  def to_pixels(coordinate, length, align_corners):
      if align_corners:
          return (coordinate + 1) / 2 * (length - 1)
      return ((coordinate + 1) * length - 1) / 2

  # What cannot be an index, NaN included, lies outside.
  def bounded(position):
      return position if abs(position) < 2.0**40 else -100

  # Where the padding reads. At an edge and beyond, the position has no slope.
  def with_padding(position, length, padding_mode, align_corners):
      if padding_mode == ZEROS:
          return bounded(position)
      if padding_mode == REFLECTION:
          low, span = (0.0, length - 1) if align_corners else (-0.5, length)
          distance = abs(position - low)
          past = distance - floor(distance / (2 * span)) * (2 * span)
          position = low + (past if past < span else 2 * span - past)
      return (position if position < length - 1 else length - 1) if position > 0 else 0

  def sampled_taps(position, interpolation_mode):
      if interpolation_mode == NEAREST:
          return ((i64(round(position)), 1),)
      low = floor(position)
      return (i64(low), 1 - (position - low)), (i64(low) + 1, position - low)

  # This one works on whole tensors. It gives a plane of positions for each of x, y and z.
  def pixel_positions(input, grid, rank, padding_mode, align_corners):
      check(input.dim() == rank + 2, f"the input must be {rank + 2}-D, but its shape is {input.shape}")
      check(
          grid.dim() == rank + 2 and grid.size(0) == input.size(0) and grid.size(-1) == rank,
          f"grid must be {rank + 2}-D, of {input.size(0)} by ... by {rank}, not {grid.shape}",
      )
      check_same_dtype(grid, input, "grid")
      check(min(input.shape[2:]) > 0, "a sampled axis must not be empty")
      lengths = three_axes(input.shape[2:], rank)
      positions = _pixel_positions(grid.flatten(0, -2), lengths, padding_mode, align_corners)
      return positions.view(rank, *grid.shape[:-1])

ops:
- func: grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor
  doc: |
    Reads (N, C, H, W) images at the points (x, y) of an (N, OH, OW, 2) `grid`.

    -1 and 1 are the outer pixels' centres with `align_corners`, and otherwise their edges.
    `interpolation_mode` is 0 for bilinear, 1 for nearest or 2 for bicubic. Outside the image,
    `padding_mode` is 0 for zeros, 1 for the border or 2 for reflection.
  types: {T: floats}
  autogen: [out]
  reference: torch.grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners)
  replaces: grid_sampler_2d
  inputs: |
    input: T[N, C, H, W]
    grid: T[N, OH, OW, 2] = between(-1.5, 1.5)
    interpolation_mode = below(3)
    padding_mode = below(3)
  composite: |
    check(0 <= padding_mode <= 2, f"padding_mode must be 0, 1 or 2, not {padding_mode}")
    if interpolation_mode != 2:
        return _sample_images(input, pixel_positions(input, grid, 2, padding_mode, align_corners), interpolation_mode)
    # A cubic's taps are padded one by one.
    positions = pixel_positions(input, grid, 2, 0, align_corners)
    pixels, weights = _cubic_taps(positions.flatten(1), input.shape[2:], padding_mode, align_corners)
    shape = [2, 4] + positions.shape[1:]
    return _sample_taps(input, pixels.view(shape), weights.view(shape))

- func: grid_sampler_3d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor
  doc: |
    As `grid_sampler_2d`, for (N, C, D, H, W) volumes and an (N, OD, OH, OW, 3) `grid` of points
    (x, y, z). It has no cubic mode.
  types: {T: floats}
  autogen: [out]
  reference: torch.grid_sampler_3d(input, grid, interpolation_mode, padding_mode, align_corners)
  replaces: grid_sampler_3d
  inputs: |
    input: T[N, C, D, H, W]
    grid: T[N, 2, OH, OW, 3] = between(-1.5, 1.5)
    interpolation_mode = below(2)
    padding_mode = below(3)
  composite: |
    check(0 <= padding_mode <= 2, f"padding_mode must be 0, 1 or 2, not {padding_mode}")
    return _sample_volumes(input, pixel_positions(input, grid, 3, padding_mode, align_corners), interpolation_mode)

# Where F.grid_sample sends some calls on a GPU.
- func: _cudnn_grid_sampler(Tensor self, Tensor grid) -> Tensor
  replaces: cudnn_grid_sampler
  inputs: |
    self: T[N, C, H, W]
    grid: T[N, OH, OW, 2] = between(-1.5, 1.5)
  composite: return grid_sampler_2d(self, grid, 0, 0, True)

- func: _pixel_positions(Tensor points, SymInt[3] lengths, int padding_mode, bool align_corners) -> Tensor
  inputs: |
    points = between(-1.5, 1.5)
    lengths = [between(1, 9)] * 3
    padding_mode = below(3)
  kernel: |
    points: T[P, K]
    if T == f64:
        result: f64[K, P]
    else:
        result: f32[K, P]
    D, H, W = lengths
    for k, p in grid(K, P):
        length = W if k == 0 else H if k == 1 else D
        position = to_pixels(points[p, k], length, align_corners)
        result[k, p] = with_padding(position, length, padding_mode, align_corners)

- func: _sample_images(Tensor input, Tensor positions, int interpolation_mode) -> Tensor
  static: {interpolation_mode: [0, 1]}
  inputs: positions = between(-2, 6)
  kernel: |
    input: T[N, C, H, W]
    if T == f64:
        positions: f64[2, N, OH, OW]
    else:
        positions: f32[2, N, OH, OW]
    result: T[N, C, OH, OW]
    def pixel(n, c, y, x):
        return input[n, c, y, x] if 0 <= y < H and 0 <= x < W else 0
    for n, c, h, w in grid(N, C, OH, OW):
        columns, rows = [sampled_taps(positions[k, n, h, w], interpolation_mode) for k in range(2)]
        result[n, c, h, w] = sum(a * sum(b * pixel(n, c, y, x) for x, b in columns) for y, a in rows)

- func: _cubic_taps(Tensor positions, SymInt[2] lengths, int padding_mode, bool align_corners) -> (Tensor pixels, Tensor weights)
  types: {T: [f32, f64]}
  inputs: |
    positions = between(-2, 6)
    lengths = [between(1, 9)] * 2
    padding_mode = below(3)
  kernel: |
    positions: T[2, P]
    pixels: T[2, 4, P]
    weights: T[2, 4, P]
    H, W = lengths
    for k, tap, p in grid(2, 4, P):
        low = floor(positions[k, p])
        pixels[k, tap, p] = with_padding(low + (tap - 1), W if k == 0 else H, padding_mode, align_corners)
        weights[k, tap, p] = cubic_filter(positions[k, p] - low - (tap - 1), -0.75)

- func: _sample_taps(Tensor input, Tensor pixels, Tensor weights) -> Tensor
  inputs: pixels = one_of(-1, 0, 1, 2, 3)
  kernel: |
    input: T[N, C, H, W]
    if T == f64:
        pixels: f64[2, 4, N, OH, OW]
        weights: f64[2, 4, N, OH, OW]
    else:
        pixels: f32[2, 4, N, OH, OW]
        weights: f32[2, 4, N, OH, OW]
    result: T[N, C, OH, OW]
    for n, c, h, w in grid(N, C, OH, OW):
        total = 0.0
        for i in range(4):
            for j in range(4):
                y, x = i64(pixels[1, i, n, h, w]), i64(pixels[0, j, n, h, w])
                if 0 <= y < H and 0 <= x < W:
                    total += weights[1, i, n, h, w] * weights[0, j, n, h, w] * input[n, c, y, x]
        result[n, c, h, w] = total

- func: _sample_volumes(Tensor input, Tensor positions, int interpolation_mode) -> Tensor
  static: {interpolation_mode: [0, 1]}
  inputs: positions = between(-2, 6)
  kernel: |
    input: T[N, C, D, H, W]
    if T == f64:
        positions: f64[3, N, OD, OH, OW]
    else:
        positions: f32[3, N, OD, OH, OW]
    result: T[N, C, OD, OH, OW]
    def voxel(n, c, z, y, x):
        return input[n, c, z, y, x] if 0 <= z < D and 0 <= y < H and 0 <= x < W else 0
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        columns, rows, planes = [sampled_taps(positions[k, n, d, h, w], interpolation_mode) for k in range(3)]
        result[n, c, d, h, w] = sum(
            p * sum(a * sum(b * voxel(n, c, z, y, x) for x, b in columns) for y, a in rows)
            for z, p in planes
        )
