// From torch's values to the plain ones that kernels take.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

at::ScalarType scalar_type(DType dtype);

// "float32", as Python spells it.
std::string dtype_name(at::ScalarType type);

// The dtype that a call computes in, by torch's promotion and the op's `promote`.
DType promoted_dtype(const Frame& frame);

// Of the tensor at a position, in a call that computes in `dtype`.
at::ScalarType type_at(const Op& op, int position, DType dtype);

// Whether an operand is a 0-d tensor of another dtype beside halves. Like a Python number, it
// reaches the body as a float32, and is not rounded to a half on the way.
bool is_wide_number(const Tensor& operand, DType dtype);

// Owns what a Call points to.
class Arguments {
 public:
  // Reads everything but the tensors' data. A symbolic number becomes concrete.
  explicit Arguments(const Frame& frame);
  Arguments(const Overload& overload, c10::ArrayRef<IValue> values);

  Argument& operator[](int position) { return arguments_[position]; }
  const Argument* data() const { return arguments_.data(); }

 private:
  void add(const Overload& overload, const IValue& value);

  c10::SmallVector<Argument, 10> arguments_;
  std::vector<std::vector<Number>> lists_;
};

// Makes an operand the constant `value`, in the type that `dtype` is computed in. A Python integer
// must fit; a tensor's wraps.
void set_constant(Argument& operand, const at::Scalar& value, DType dtype, bool must_fit);

}  // namespace of
