// The language's built-ins on tensors. Their values are torch's, and their derivatives the
// language's: one that is exactly zero stays zero through an infinite slope, and a tie is split.
#pragma once

#include <ATen/core/Tensor.h>

namespace of::maths {

using at::Tensor;

// `d * slope` and `d / divisor`, but zero wherever `d` is.
Tensor times(const Tensor& d, const Tensor& slope);
Tensor over(const Tensor& d, const Tensor& divisor);

Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor lgamma(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sinpi(const Tensor& x);
Tensor cospi(const Tensor& x);
Tensor grad_as(const Tensor& value, const Tensor& proxy);
Tensor atan2(const Tensor& y, const Tensor& x);
Tensor pow(const Tensor& base, const Tensor& exponent);
Tensor pow(const Tensor& base, const at::Scalar& exponent);
Tensor max(const Tensor& a, const Tensor& b);
Tensor max(const Tensor& x, const at::Scalar& bound);
Tensor min(const Tensor& a, const Tensor& b);
Tensor min(const Tensor& x, const at::Scalar& bound);

}  // namespace of::maths
