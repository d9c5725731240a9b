# The derivatives of the log-gamma function.
helpers: |
  # Printed by tools/fit_gamma.py. Polynomials run from the highest power down.
  DIGAMMA_FAR = 12

  ROOT_F32 = (1.4616321325302124, 1.243815006546356e-08)
  DIGAMMA_P_F32 = (-0.085980766, 0.92431784, 135.88017, 1266.1111, 3214.1936, 2195.7202)
  DIGAMMA_Q_F32 = (1.0, 73.20289, 1005.7212, 4089.8523, 5410.3096, 1812.2003)
  DIGAMMA_SERIES_F32 = (-0.008333334, 0.083333336)
  TRIGAMMA_P_F32 = (0.08333169, 0.41636643, 0.7891269, 0.58037984)
  TRIGAMMA_Q_F32 = (1.0, 5.495876, 12.239668, 12.867141, 5.377517)
  COT_F32 = (1.7382939, 0.23728205, 0.74463624, 0.6620233, 0.67615193, 0.7101283)

  ROOT_F64 = (1.4616321449683622, 9.549995429965697e-17)
  DIGAMMA_P_F64 = (
      -0.11455427265707242, -19.32946585018462, -149.0590088499892, 37249.42821042542,
      1151673.1452499256, 13417816.901122468, 74795392.70460589, 208933955.9372649,
      275357781.9623369, 131999558.69186263,
  )
  DIGAMMA_Q_F64 = (
      1.0, 328.9699434899485, 25022.505951977582, 724589.2387474511, 9767737.978509877,
      67353375.24077317, 245162501.5855203, 458633537.6159698, 393035606.18726134,
      108943592.52519614,
  )
  DIGAMMA_SERIES_F64 = (
      -0.021092796092796094, 0.007575757575757576, -0.004166666666666667,
      0.003968253968253968, -0.008333333333333333, 0.08333333333333333,
  )
  TRIGAMMA_P_F64 = (
      0.08333333333250921, 1.3180701286509984, 9.394529956629901, 38.843016772800034,
      100.29918578462957, 161.78872556274413, 151.63153954268734, 64.41698720963775,
  )
  TRIGAMMA_Q_F64 = (
      1.0, 16.316841542490522, 120.90944698775047, 526.5678700539125, 1464.514333127457,
      2651.3379520594367, 3042.4113666852945, 2021.5524851837195, 596.8564531341062,
  )
  COT_F64 = (
      5.299157064636584, -4.6025374976125, 3.719649702962979, -0.43592833102536177,
      0.9356452049657826, 0.6206724985028023, 0.6722622246695866, 0.6661914983239909,
      0.6667285676826368, 0.6667966736284197, 0.6671967882700518, 0.66883786669856,
      0.6758809977958778, 0.7101318663035361,
  )

  ZETA_SERIES = (
      0.08333333333333333, -0.001388888888888889, 3.306878306878307e-05,
      -8.267195767195768e-07, 2.08767569878681e-08, -5.284190138687493e-10,
      1.3382536530684679e-11, -3.3896802963225827e-13,
  )

  def horner(x, coefficients):
      total = coefficients[0]
      for coefficient in coefficients[1:]:
          total = fma(total, x, coefficient)
      return total

  def polynomial(x, single, double):
      return horner(x, double) if type(x) == f64 else horner(x, single)

  def pi_cot_pi(x):
      # The reduction is exact, and the pole and the zeros are explicit factors, so the
      # relative error is small for every x.
      r = x - round(x)
      s = r * r
      zeros = fma(-4 * r, r, 1)
      return fma(zeros * s, polynomial(s, COT_F32, COT_F64), zeros) / r

  def shifted_digamma(z, shift):
      # digamma(z + shift) for z >= 0. The shift comes apart because rounding the sum
      # would lose the distance to the root.
      x = z + shift
      if x < DIGAMMA_FAR:
          # (x - root) / (x * (1/4 + p/q)), where the exact 1/4 damps the rounding
          # errors of p and q.
          root, root_low = ROOT_F64 if type(x) == f64 else ROOT_F32
          p = polynomial(x, DIGAMMA_P_F32, DIGAMMA_P_F64)
          q = polynomial(x, DIGAMMA_Q_F32, DIGAMMA_Q_F64)
          return fma(z - (root - shift), q, -root_low * q) / (x * fma(0.25, q, p))
      t = 1 / x
      series = polynomial(t * t, DIGAMMA_SERIES_F32, DIGAMMA_SERIES_F64)
      return fma(-t, fma(t, series, 0.5), log(x))

  def positive_trigamma(x):
      # 1 / x**2 + 1 / (x + 1/2 + p/q). The correction p/q fades like 1 / (12 * x), and
      # is lost in rounding long before q would overflow.
      bounded = min(x, 1e8)
      p = polynomial(bounded, TRIGAMMA_P_F32, TRIGAMMA_P_F64)
      q = polynomial(bounded, TRIGAMMA_Q_F32, TRIGAMMA_Q_F64)
      t = 1 / x
      return fma(t, t, 1 / (x + (0.5 + p / q)))

  def power(base, n):
      product = base if (n & 1) == 1 else f64(1)
      bits = n >> 1
      while bits > 0:
          base *= base
          if (bits & 1) == 1:
              product *= base
          bits = bits >> 1
      return product

  def zeta_tail(n, x, scale):
      # The Euler-Maclaurin series for scaled_zeta, which needs x to be large beside n.
      order = f64(n)
      t = 1 / x
      series = fma(0.5 * order, t, 1)
      rising = f64(1)
      for j, coefficient in enumerate(ZETA_SERIES):
          rising *= (order + 2 * j) * (order + (2 * j + 1)) * (t * t)
          series = fma(coefficient, rising, series)
      return power(scale * t, n) * (scale / order * series)

  def scaled_zeta(n, x, scale):
      # The sum of (scale / (x + k)) ** (n + 1) over k >= 0, for an f64 x >= 0, as
      # accurately as T needs. With the scale inside the power, nothing overflows or
      # underflows before the sum does.
      far = (f64(n) + 8) * (1.2 if T == f64 else 0.5)
      total = f64(0)
      y = x
      # Whatever n and x are, y gets far or the terms die out within 50 steps.
      for k in range(50):
          if y >= far or isnan(y):
              break
          ratio = scale / y
          term = power(ratio, n) * ratio
          total += term
          if term <= total * (1e-16 if T == f64 else 1e-8):
              return total
          y += 1
      return total + zeta_tail(n, y, scale)

  def two_sided_zeta(n, a, scale):
      # The same sum over every integer k, for 0 <= a <= 1/2.
      h = 0.5 - a
      order = f64(n)
      even = (n & 1) == 0
      if even and h * (order + 4) < 0.03:
          # The two sides cancel, so take the Taylor series about their zero at 1/2.
          total = f64(0)
          if h > 0:
              step = h / scale
              weight = 2 * (order + 1) * step
              for j in range(1, 9, 2):
                  total += weight * scaled_zeta(n + j, f64(0.5), scale)
                  weight *= (order + j + 1) * (order + j + 2) * step**2
                  weight /= (j + 1) * (j + 2)
          return total
      right = scaled_zeta(n, a, scale)
      if isinf(right):
          return right
      left = scaled_zeta(n, 1 - a, scale)
      return right - left if even else right + left

ops:
- func: digamma(Tensor self) -> Tensor
  doc: |
    The logarithmic derivative of the gamma function.

    Within 8 ULP for positive inputs, the root near 1.46 included. For negative x it is
    within 8 ULP of the larger term of `digamma(1 - x) - pi * cot(pi * x)`. It is -inf
    at +0.0, +inf at -0.0 and NaN at the negative integers.
  types: {T: floats}
  promote: int_to_float
  autogen: [inplace, out]
  reference: torch.digamma(self)
  replaces: digamma
  pointwise: |
    reflect = self < 0
    # Adding -0.0 changes nothing, whereas +0.0 would lose the sign of a zero.
    value = shifted_digamma(-self if reflect else self, 1.0 if reflect else -0.0)
    if reflect:
        return nan if self == round(self) else value - pi_cot_pi(self)
    return value

- func: trigamma(Tensor self) -> Tensor
  doc: |
    The derivative of `digamma`.

    Within 8 ULP for every input. It is +inf at zero and at the negative integers.
  types: {T: floats}
  promote: int_to_float
  autogen: [inplace, out]
  reference: torch.special.zeta(2, self.double()).to(torch.result_type(self, 1.0))
  pointwise: |
    value = positive_trigamma(1 - self if self < 0 else self)
    if self < 0:
        cot = pi_cot_pi(self)
        return fma(cot, cot, pi * pi - value)
    return value

- func: polygamma(int n, Tensor self) -> Tensor
  doc: |
    The `n`-th derivative of `digamma`, for `n >= 0`.

    Up to order 100 the relative error is below 2e-5 in float32 and 1e-12 in float64
    wherever the result is a normal number. For negative inputs that is relative to the
    larger term of the reflection formula. From order 1 up, a pole gives the limit from
    the right, and -0.0 the limit from the left. The time does not grow with the input.
  types: {T: floats}
  promote: int_to_float
  autogen: [inplace, out]
  reference: torch.polygamma(n, self)
  replaces: polygamma
  pointwise: |
    check(n >= 0, "the order n must not be negative")
    scale = exp(lgamma(f64(n) + 1) / (f64(n) + 1))  # scale ** (n + 1) is n!
    if n == 0:
        return digamma(self)
    if n == 1:
        return trigamma(self)

    # A power multiplies its base's rounding error by n + 1, so f32 is not enough.
    x = f64(self)
    odd = (n & 1) == 1
    total = scaled_zeta(n, 1 - x if x < 0 else x, scale)
    if x < 0:
        # The terms from x upward are all the terms, less those from x - 1 downward.
        r = x - round(x)
        whole = two_sided_zeta(n, abs(r), scale)
        if r < 0 and not odd:
            whole = -whole
        total = whole if isinf(whole) else whole - (total if odd else -total)
    return total if odd else -total
