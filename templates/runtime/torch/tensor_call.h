// What a derivative formula needs to run as ordinary, differentiable tensor ops.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "runtime/core/formulas.h"
#include "runtime/torch/op.h"

namespace of {

using at::Tensor;

class TensorCall : public Call {
 public:
  // `like` has the results' shape and device.
  TensorCall(const Call& call, const c10::IValue* values, Tensor like, size_t results)
      : Call(call), values_(values), like_(std::move(like)), stored_(results) {}

  // An operand in the compute type of its dtype. None reads as zero.
  Tensor input(int position) const { return input(position, dtype); }
  Tensor input(int position, DType dtype) const;

  // Each element's position, given the argument that says which axes count. See Note [Positions].
  Tensor positions(int position) const;

  // A host value as a 0-d tensor.
  template <class T>
  Tensor splat(T value) const {
    return full(value, c10::CppTypeToScalarType<T>::value);
  }

  // One of the call's own arguments, to hand on.
  const c10::IValue& forwarded(int position) const { return values_[position]; }

  // Calls an op of the library on operands cast to a dtype. The results are widened again.
  std::vector<Tensor> invoke(const char* name, const char* overload, DType dtype,
                             std::vector<c10::IValue> arguments) const;

  // Applies a built-in to floats through the library's private op, which has its slopes.
  Tensor builtin(const char* name, Tensor a, Tensor b = {}, Tensor c = {}) const;

  void store(int index, Tensor value) { stored_[index] = std::move(value); }
  const Tensor& stored(int index) const { return stored_[index]; }

  using Call::require;
  void require(const Tensor& holds, const char* message) const;

 private:
  Tensor full(const at::Scalar& value, at::ScalarType type) const;

  const c10::IValue* values_;
  Tensor like_;
  std::vector<Tensor> stored_;
};

template <class To>
Tensor cast(const Tensor& x);

template <DType kHalf>
Tensor round_to(const Tensor& x) {
  return x.to(kHalf == f16 ? at::kHalf : at::kBFloat16).to(at::kFloat);
}

// For masks, predicates and integers. These overloads take their operands by value, so that they
// win over the templates for numbers in formulas.h.
bool any(Tensor mask);
Tensor where(Tensor condition, Tensor a, Tensor b);
Tensor abs(Tensor x);
Tensor is_nan(Tensor x);
Tensor is_inf(Tensor x);
Tensor min(Tensor a, Tensor b);
Tensor max(Tensor a, Tensor b);
Tensor fma(Tensor a, Tensor b, Tensor c);
Tensor fmod(Tensor a, Tensor b);
Tensor floor_modulo(Tensor a, Tensor b);
Tensor floor_divide(Tensor a, Tensor b);
Tensor shift_left(Tensor a, Tensor count);
Tensor shift_right(Tensor a, Tensor count);
Tensor trip_count(Tensor start, Tensor stop, Tensor step);
Tensor power(Tensor base, Tensor exponent);

}  // namespace of
