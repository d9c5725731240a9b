# Exact remainders.
ops:
- func: remainder.Tensor(Tensor self, Tensor other) -> Tensor
  doc: |
    The remainder of floor division, with the sign of `other`: Python's `%`.

    The exact remainder is rounded at most once, however large the quotient is. A zero
    divisor gives NaN for floats and is an error for integers.
  types: {T: [ints, floats]}
  autogen: [inplace, out, scalar]
  reference: torch.remainder(self, other)
  replaces: remainder
  pointwise: |
    return self % other

- func: fmod.Tensor(Tensor self, Tensor other) -> Tensor
  doc: |
    The remainder of division toward zero, with the sign of the dividend: C's `fmod`.

    The result is exact, however large the quotient is. A zero divisor gives NaN for
    floats and is an error for integers.
  types: {T: [ints, floats]}
  autogen: [inplace, out, scalar]
  reference: torch.fmod(self, other)
  replaces: fmod
  pointwise: |
    return fmod(self, other)
