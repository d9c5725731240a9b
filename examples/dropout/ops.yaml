library: dropout
grad_order: 1
ops:
- func: dropout_add(Tensor self, Tensor residual, float p, bool training=True, *, Generator? generator=None) -> Tensor
  doc: Zeroes each element with probability `p`, scales up the rest, and adds the residual.
  types: {T: [f16, bf16, f32]}
  inputs: p = between(0, 1)
  bench: shape = [2048, 4096]; p = 0.1
  pointwise: |
    check(0 <= p <= 1, "p must be between 0 and 1")
    if not training:
        return residual + self
    return residual + (self * (1 / (1 - p)) if rand() >= p else 0)

- func: round_to_bf16(Tensor self) -> Tensor
  doc: Rounds up or down at random, so that the result is right on average.
  pointwise: |
    self: f32
    result: bf16
    if not isfinite(self):
        return self
    bits = bitcast(self, i32) + i32(rand() * 2**16)
    return grad_as(bitcast(bits & -(2**16), f32), self)
