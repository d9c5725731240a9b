#include "runtime/torch/tensor_call.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/derivatives.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/registry.h"
#include "runtime/torch/unbroadcast.h"

namespace of {
namespace {

// An element that a check or a branch has ruled out may still hold a zero divisor.
Tensor nonzero(const Tensor& divisor) { return divisor.masked_fill(divisor == 0, 1); }

}  // namespace

Tensor TensorCall::input(int position, DType dtype) const {
  const IValue& value = values_[position];
  const at::ScalarType type = scalar_type(compute_dtype(dtype));
  if (!value.isTensor() || !value.toTensor().defined())
    return full(value.isScalar() ? value.toScalar() : 0, at::kDouble).to(type);
  const Tensor& given = value.toTensor();
  const Tensor loaded =
      given.to(like_.device(), is_wide_number(given, dtype) ? type : scalar_type(dtype)).to(type);
  // If torch's ops broadcast it, they would also sum its next derivative. See unbroadcast.h.
  const bool spreads = is_summed_in_parallel(like_) && is_watched(loaded) &&
                       !std::ranges::equal(loaded.sym_sizes(), like_.sym_sizes(), is_same);
  return spreads ? builtin("identity", loaded, like_.detach().to(type)) : loaded;
}

Tensor TensorCall::positions(int position) const {
  const int64_t rank = std::clamp<int64_t>(values_[position].toInt(), 0, like_.dim());
  const c10::SymIntArrayRef sizes = like_.sym_sizes().slice(like_.dim() - rank);
  c10::SymInt count = 1;
  for (const c10::SymInt& size : sizes) count *= size;
  return at::arange(count, at::dtype(at::kLong).device(like_.device())).view_symint(sizes);
}

Tensor TensorCall::full(const at::Scalar& value, at::ScalarType type) const {
  return at::scalar_tensor(value, at::TensorOptions(type).device(like_.device()));
}

std::vector<Tensor> TensorCall::invoke(const char* name, const char* overload, DType operand_dtype,
                                       std::vector<IValue> stack) const {
  for (IValue& argument : stack) {
    if (argument.isTensor()) argument = argument.toTensor().to(scalar_type(operand_dtype));
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  own_op(name, overload).callBoxed(stack);
  std::vector<Tensor> tensors;
  for (const IValue& result : stack) {
    const Tensor& tensor = result.toTensor();
    tensors.push_back(
        tensor.is_floating_point() ? tensor.to(scalar_type(compute_dtype(operand_dtype))) : tensor);
  }
  return tensors;
}

Tensor TensorCall::builtin(const char* name, Tensor a, Tensor b, Tensor c) const {
  static const c10::OperatorHandle handle = own_op("_opforge_builtin");
  const Tensor unused = at::scalar_tensor(0, a.scalar_type());
  Stack stack{std::move(a), b.defined() ? b : unused, c.defined() ? c : unused, name};
  handle.callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

void TensorCall::require(const Tensor& holds, const char* message) const {
  require(!of::any(~holds), message);
}

template <class To>
Tensor cast(const Tensor& x) {
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<To>::value;
  if (kIsFloat<To> || !x.is_floating_point()) return x.to(kType);
  const Tensor low = x <= kLowest<To>, high = x >= kHighest<To>;
  const Tensor inside = x.masked_fill(low | high | x.isnan(), 0).to(kType);
  return inside.masked_fill(low, kLowest<To>).masked_fill(high, kHighest<To>);
}

template Tensor cast<uint8_t>(const Tensor&);
template Tensor cast<int8_t>(const Tensor&);
template Tensor cast<int16_t>(const Tensor&);
template Tensor cast<int32_t>(const Tensor&);
template Tensor cast<int64_t>(const Tensor&);
template Tensor cast<float>(const Tensor&);
template Tensor cast<double>(const Tensor&);

// Unlike `any`, this looks across the batch under vmap, and so gives one answer.
bool any(Tensor mask) { return mask._is_any_true().item<bool>(); }

Tensor where(Tensor condition, Tensor a, Tensor b) { return at::where(condition, a, b); }

Tensor abs(Tensor x) { return x.abs(); }
Tensor is_nan(Tensor x) { return x.isnan(); }
Tensor is_inf(Tensor x) { return x.isinf(); }
Tensor min(Tensor a, Tensor b) { return at::where(b < a, b, a); }
Tensor max(Tensor a, Tensor b) { return at::where(b > a, b, a); }
Tensor fma(Tensor a, Tensor b, Tensor c) { return c.addcmul(a, b); }
Tensor fmod(Tensor a, Tensor b) { return a.fmod(nonzero(b)); }
Tensor floor_modulo(Tensor a, Tensor b) { return a.remainder(nonzero(b)); }
Tensor shift_left(Tensor a, Tensor count) { return a.bitwise_left_shift(count); }
Tensor shift_right(Tensor a, Tensor count) { return a.bitwise_right_shift(count); }
Tensor power(Tensor base, Tensor exponent) { return base.pow(exponent); }

Tensor floor_divide(Tensor a, Tensor b) {
  // The lowest integer over -1 would trap.
  const Tensor flips = b.dtype() == at::kByte ? b != b : b == -1;
  return at::where(flips, -a, a.div(nonzero(b).masked_fill(flips, 1), "floor"));
}

Tensor trip_count(Tensor start, Tensor stop, Tensor step) {
  const Tensor whole = of::floor_divide(stop, step) - of::floor_divide(start, step);
  const Tensor rest = floor_modulo(stop, step) - floor_modulo(start, step);
  const Tensor count = whole + (rest.sign() * step.sign() > 0);
  const Tensor runs = at::where(step > 0, start<stop, start> stop);
  return at::where(runs, count.masked_fill(count < 0, kHighest<int64_t>), count.clamp_max(0));
}

}  // namespace of
