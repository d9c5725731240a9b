// A call of a hand-written kernel, between the checks that the op's own body implies.
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/devices.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

// Checks the arguments, and returns meta tensors that are what the results must be.
Stack expected_results(const Frame& frame) {
  Stack values = frame.declared();
  for (const int position : frame.op.operands) {
    replace_tensors(values[position], [](const Tensor& t) {
      return at::empty_strided(t.sizes(), t.strides(), t.options().device(at::kMeta));
    });
  }
  frame.overload.functional->handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta),
                                                    &values);
  return values;
}

// A pointwise kernel gets tensors of one shape, dtype and device.
Stack prepared_arguments(const Frame& frame, at::Device device, c10::IntArrayRef sizes) {
  Stack values = frame.declared();
  for (const int position : frame.op.operands) {
    IValue& value = values[position];
    if (frame.op.body == Body::pointwise) {
      const DType dtype = frame.op.declared_at(position).value_or(promoted_dtype(frame));
      const auto options = at::TensorOptions(scalar_type(dtype)).device(device);
      if (value.isScalar()) value = at::scalar_tensor(value.toScalar(), options);
      replace_tensors(value, [&](const Tensor& t) { return t.to(options).expand(sizes); });
    } else {
      replace_tensors(value, [&](const Tensor& t) { return t.to(device); });
    }
  }
  return values;
}

// torch.compile counts on a result being new, and on the strides that meta tensors promise.
Tensor conformed(const Frame& frame, const Tensor& result, const Tensor& expected,
                 at::Device device) {
  TORCH_CHECK(result.defined(), frame.op.name, ": the hand-written kernel returned no tensor");
  TORCH_CHECK(result.sizes() == expected.sizes() && result.dtype() == expected.dtype() &&
                  result.device() == device,
              frame.op.name, ": the hand-written kernel returned ",
              dtype_name(result.scalar_type()), result.sizes(), " on ", result.device(),
              ", but the body declares ", dtype_name(expected.scalar_type()), expected.sizes(),
              " on ", device);
  const bool is_new = result.storage().use_count() == 1 && result.use_count() == 1;
  if (is_new && result.strides() == expected.strides()) return result;
  return at::empty_strided(expected.sizes(), expected.strides(), result.options()).copy_(result);
}

}  // namespace

thread_local int64_t handwritten_failures = 0;

void run_handwritten(const Frame& frame, c10::DispatchKeySet keys) {
  const OnDevice on(frame, keys);
  if (frame.overload.mode != Mode::functional) {
    for (const int position : frame.targets()) check_overlap(frame, position);
    return write_through_functional(frame, frame.declared());
  }
  const Stack expected = expected_results(frame);
  Stack values = prepared_arguments(frame, on.device, expected[0].toTensor().sizes());
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  Tensors results;
  try {
    frame.overload.handwritten.at(key).redispatchBoxed(keys, &values);
    for (size_t i = 0; i < values.size(); ++i)
      results.push_back(conformed(frame, values[i].toTensor(), expected[i].toTensor(), on.device));
  } catch (const c10::Error&) {
    // The arguments have been accepted, so override() must not take this for a refusal.
    ++handwritten_failures;
    throw;
  }
  frame.finish(std::move(results));
}

}  // namespace of
