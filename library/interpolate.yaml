# The overloads that F.interpolate calls. torch.compile would take ATen's apart before they
# reached the ops of nearest.yaml and resizing.yaml.
helpers: |
  # F.interpolate gives sizes or scales. In the sizes' place there are scales of 0, which mean none.
  def sizes_and_scales(x, rank, output_size, scale_factors):
      check(x.dim() == rank + 2, f"the input must be {rank + 2}-D, but its shape is {x.shape}")
      check((output_size is None) != (scale_factors is None), "give output_size or scale_factors")
      sizes, scales = x.shape[2:], [0.0] * rank
      if output_size is not None:
          sizes = output_size
      if scale_factors is not None:
          scales = scale_factors
          sizes = [floor(length * scale) for length, scale in zip(sizes, scales)]
      check(len(sizes) == len(scales) == rank, f"expects {rank} sizes or scales")
      return sizes, scales

  # The ops that ATen's overloads pass a call on to are autocast to float32 on a GPU.
  def as_autocast(x):
      is_half = x.dtype == f16 or x.dtype == bf16
      return x.float() if is_half and x.is_cuda and torch.is_autocast_enabled("cuda") else x

ops:
- func: _interpolate_linear(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: upsample_linear1d.vec
  inputs: &signals |
    input: T[N, C, W]
    output_size = None
    scale_factors = [1.5]
  composite: |
    sizes, scales = sizes_and_scales(input, 1, output_size, scale_factors)
    return upsample_linear1d(as_autocast(input), sizes, align_corners, scales[0])

- func: _interpolate_bilinear(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: upsample_bilinear2d.vec
  inputs: &images |
    input: T[N, C, H, W]
    output_size = None
    scale_factors = [1.5, 2.0]
  composite: |
    sizes, scales = sizes_and_scales(input, 2, output_size, scale_factors)
    return upsample_bilinear2d(as_autocast(input), sizes, align_corners, scales[0], scales[1])

- func: _interpolate_trilinear(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: upsample_trilinear3d.vec
  inputs: &volumes |
    input: T[N, C, D, H, W]
    output_size = [2, 3, 4]
    scale_factors = None
  composite: |
    sizes, scales = sizes_and_scales(input, 3, output_size, scale_factors)
    resized = upsample_trilinear3d(as_autocast(input), sizes, align_corners, scales[0], scales[1], scales[2])
    return in_format_of(resized, input, 3)

- func: _interpolate_bicubic(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: upsample_bicubic2d.vec
  inputs: *images
  composite: |
    sizes, scales = sizes_and_scales(input, 2, output_size, scale_factors)
    return upsample_bicubic2d(as_autocast(input), sizes, align_corners, scales[0], scales[1])

- func: _interpolate_bilinear_aa(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: _upsample_bilinear2d_aa.vec
  inputs: *images
  composite: |
    sizes, scales = sizes_and_scales(input, 2, output_size, scale_factors)
    return upsample_bilinear2d_aa(as_autocast(input), sizes, align_corners, scales[0], scales[1])

- func: _interpolate_bicubic_aa(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  replaces: _upsample_bicubic2d_aa.vec
  inputs: *images
  composite: |
    sizes, scales = sizes_and_scales(input, 2, output_size, scale_factors)
    return upsample_bicubic2d_aa(as_autocast(input), sizes, align_corners, scales[0], scales[1])

- func: _interpolate_nearest1d(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
  replaces: upsample_nearest1d.vec
  inputs: *signals
  composite: |
    sizes, scales = sizes_and_scales(input, 1, output_size, scale_factors)
    return upsample_nearest1d(as_autocast(input), sizes, scales[0]).contiguous()

- func: _interpolate_nearest2d(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
  replaces: upsample_nearest2d.vec
  inputs: *images
  composite: |
    sizes, scales = sizes_and_scales(input, 2, output_size, scale_factors)
    return in_format_of(upsample_nearest2d(as_autocast(input), sizes, scales[0], scales[1]), input, 2)

- func: _interpolate_nearest3d(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
  replaces: upsample_nearest3d.vec
  inputs: *volumes
  composite: |
    sizes, scales = sizes_and_scales(input, 3, output_size, scale_factors)
    return in_format_of(upsample_nearest3d(as_autocast(input), sizes, scales[0], scales[1], scales[2]), input, 3)
