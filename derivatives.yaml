# A remainder is self - quotient * other, and the quotient is constant between jumps.
# `//` is exact, whereas self / other can round up to the next integer: 1 / 0.1 gives
# 10, but 0.1 fits into 1 only nine times.
- name: remainder.Tensor
  self: grad
  other: -grad * (self // other)

- name: fmod.Tensor
  self: grad
  other: -grad * copysign(abs(self) // abs(other), self * other)

- name: digamma
  self: grad * trigamma(self)

- name: trigamma
  self: grad * polygamma(2, self)

- name: polygamma
  self: grad * polygamma(n + 1, self)

- name: unbind.int
  self: stack(grads, dim)
  result: auto_linear

- name: stack
  tensors: unbind(grad, dim)
  result: auto_linear

- name: upsample_nearest1d
  self: _upsample_nearest1d_backward(grad, output_size, self.shape, scales)
  result: auto_linear

- name: _upsample_nearest1d_backward
  grad_output: upsample_nearest1d(grad, output_size, scales)
  result: auto_linear

- name: upsample_nearest2d
  self: _upsample_nearest2d_backward(grad, output_size, self.shape, scales_h, scales_w)
  result: auto_linear

- name: _upsample_nearest2d_backward
  grad_output: upsample_nearest2d(grad, output_size, scales_h, scales_w)
  result: auto_linear

- name: upsample_nearest3d
  self: _upsample_nearest3d_backward(grad, output_size, self.shape, scales_d, scales_h, scales_w)
  result: auto_linear

- name: _upsample_nearest3d_backward
  grad_output: upsample_nearest3d(grad, output_size, scales_d, scales_h, scales_w)
  result: auto_linear

- name: index_select
  self: index_add(zeros_as(self), dim, index, grad)
  result: auto_linear

- name: index_add
  self: grad
  source: |
    picked = index_select(grad, dim, index)
    picked if alpha == 1 else picked * alpha
  result: auto_linear

- name: gather
  self: |
    if not sparse_grad:
        return scatter_add(zeros_as(self), dim, index, grad) if index.numel() > 0 else zeros_as(self)
    if index.numel() == 0 or self.dim() == 0:
        nowhere = index.new_zeros(self.dim(), index.numel())
        return torch.sparse_coo_tensor(nowhere, grad.flatten(), self.shape, check_invariants=False)
    along = dim % self.dim()
    places = [index if axis == along else positions_along(index, axis) for axis in range(self.dim())]
    sparse_sum([each.flatten() for each in places], along, grad.flatten(), self.shape)
  index: non_differentiable
  result: auto_linear

- name: _gather
  self: scatter_add(zeros_as(self), dim, index, grad)
  result: auto_linear

- name: scatter_add
  self: grad
  src: extended(_gather(grad, dim, index), src.shape)
  result: auto_linear

- name: _bincount
  weights: index_select(grad, 0, self)
  result: auto_linear

- name: embedding
  weight: |
    rows = indices.flatten()
    terms = grad.reshape(rows.size(0), weight.size(1))
    if not sparse and not scale_grad_by_freq:
        return _embedding_backward(terms, rows, weight.size(0), padding_idx)
    factors = terms.new_ones(())
    if scale_grad_by_freq:
        factors = shares(rows, rows >= 0, weight.size(0), wide_dtype(grad))
    if not sparse:
        rows = rows.long().masked_fill(rows == padding_idx, -1)
        return _add_rows(terms, positions_along(rows, 0), rows, factors, weight.size(0))
    if scale_grad_by_freq:
        terms = (terms * factors.unsqueeze(1)).type_as(grad)
    if padding_idx >= 0:
        kept = (rows != padding_idx).nonzero().squeeze(1)
        rows, terms = index_select(rows, 0, kept), index_select(terms, 0, kept)
    sparse_sum([rows], 0, terms, weight.shape)
  result: auto_linear

- name: _embedding_backward
  upstream: embedding(grad, indices).masked_fill((indices == padding_idx).unsqueeze(1), 0)
  result: auto_linear

- name: _embedding_bag_sum
  weight: |
    dtype, rows = wide_dtype(grad), weight.size(0)
    bag = bags_of(indices, offsets, bags, padding_idx)
    factors = grad.new_ones((), dtype=dtype).expand(indices.shape)
    if per_sample_weights is not None:
        factors = per_sample_weights.to(dtype)
    if mean:
        factors = factors * mean_factors(bag, bags, dtype)
    if scale_grad_by_freq:
        factors = factors * shares(indices.masked_fill(bag < 0, rows), bag >= 0, rows + 1, dtype)
    _add_rows(grad, bag, indices.long(), factors, rows)
  per_sample_weights: |
    bag = bags_of(indices, offsets, bags, padding_idx)
    dots = _dot_rows(grad, bag, weight, indices.long())
    dots * mean_factors(bag, bags, grad.dtype) if mean else dots
  result: |
    def bagged(rows, factors):
        return _embedding_bag_sum(rows, indices, offsets, factors, bags, padding_idx, mean, False)
    tangent = bagged(weight_t, per_sample_weights_p)
    if per_sample_weights_t is not None:
        tangent = tangent + bagged(weight_p, per_sample_weights_t)
    tangent

# The extra row takes the empty bags.
- name: _embedding_bag_max
  weight: |
    rows, width = weight.shape
    scatter_add(grad_values.new_zeros(()).expand(rows + 1, width), 0, winners, grad_values)[:rows]
  values: _gather(extended(weight_t, [weight_t.size(0) + 1]), 0, winners)

- name: _add_rows
  source: _add_rows(grad, to_rows, from_rows, factors, source.size(0))
  factors: _dot_rows(grad, to_rows, source, from_rows)
  result: |
    by_source = _add_rows(source_t, from_rows, to_rows, factors_p, rows)
    by_source + _add_rows(source_p, from_rows, to_rows, factors_t, rows)

- name: _dot_rows
  left: _add_rows(right, right_rows, left_rows, grad.to(wide_dtype(grad)), left.size(0))
  right: _add_rows(left, left_rows, right_rows, grad.to(wide_dtype(grad)), right.size(0))
  result: |
    by_left = _dot_rows(left_t, left_rows, right_p, right_rows)
    by_left + _dot_rows(left_p, left_rows, right_t, right_rows)

- name: _fractional_max_pool
  self: |
    planes = zeros_as(self).flatten(2)
    scatter_add(planes, 2, indices.flatten(2), grad_values.flatten(2)).view(self.shape)
  samples_d, samples_h, samples_w: non_differentiable
  values: _gather(self_t.flatten(2), 2, indices.flatten(2)).view(indices.shape)

- name: _cubic_taps
  pixels: non_differentiable

- name: _sample_taps
  pixels: non_differentiable

- name: _scatter_reduce
  self, src: |
    if reduce == "prod":
        return factor_gradients(grad, self, dim, index, src, include_self)
    tie_gradients(grad, result, self, dim, index, src, include_self)

- name: _split_zero
  zeros: non_differentiable

- name: _other_factors
  zeros: non_differentiable

- name: index.Tensor
  self: index_put(zeros_as(self), indices, grad, True)
  result: auto_linear

# The gradients of the rest are derived. Being linear, these need no kernel for their tangents.
- {name: upsample_linear1d, result: auto_linear}
- {name: _bilinear, result: auto_linear}
- {name: upsample_trilinear3d, result: auto_linear}
- {name: _bicubic, result: auto_linear}
- {name: _resize_smoothly, result: auto_linear}
- {name: _pad, result: auto_linear}
- {name: _adaptive_mean, result: auto_linear}
- {name: _avg_pool, result: auto_linear}
- {name: _max_unpool, result: auto_linear}
- {name: _index_copy, result: auto_linear}
- {name: _cumsum, result: auto_linear}
- {name: _pixel_losses, weight: non_differentiable, result: auto_linear}
- {name: _total_pixel_loss, weight: non_differentiable, loss: auto_linear, total_weight: non_differentiable}
