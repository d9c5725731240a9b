// Elementwise functions that have derivatives of their own, in both modes and at every order.
#pragma once

#include <ATen/core/Tensor.h>

namespace of {

using at::Tensor;

// A function of one or two tensors and a number. `b` is undefined if there is no second tensor.
struct Operands {
  Tensor a;
  Tensor b = {};
  at::Scalar number = 0;
};

class Rule {
 public:
  using Function = Tensor (*)(const Operands& x);
  // `d` times the derivative by one operand. The Jacobian is diagonal, so both modes use this.
  using Slope = Tensor (*)(const Tensor& d, const Operands& x);

  // What the slopes get as `x`, and so what autograd saves.
  enum class Reads { operands, result };

  Rule(const char* name, Function value, Slope by_a, Slope by_b = nullptr,
       Reads reads = Reads::operands);

  // Where nothing differentiates the operands, this is just `value`.
  Tensor operator()(const Operands& x) const;

  const char* const name;
  const Function value;
  const Slope slopes[2];
  const Reads reads;
};

// An alias of `view` whose gradient goes to `proxy`, which has the same values. Its tangent is
// the proxy's too, unless the view `is_linear`.
Tensor view_differentiated_as(const Tensor& view, const Tensor& proxy, bool is_linear);

}  // namespace of
