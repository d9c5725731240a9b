// The public forms of an op that draws random numbers.
//
// Each takes a key from torch's generator, with torch's own op, and calls the keyed form. Whatever
// follows torch's random ops, from CUDA graphs to vmap's `randomness`, therefore follows these too.
// See Note [Random numbers] in opforge's ir/philox.py.
#include <ATen/ops/randint.h>

#include "runtime/torch/autograd.h"
#include "runtime/torch/devices.h"
#include "runtime/torch/registry.h"
#include "runtime/torch/tensors/groups.h"

namespace of {
namespace {

// A power of two, so that every key is as likely, whose range no compiler's int64 overflows on.
constexpr int64_t kKeys = int64_t{1} << 62;

Tensor draw_keys(c10::IntArrayRef sizes, at::Device device,
                 const std::optional<at::Generator>& generator) {
  const at::TensorOptions options = at::dtype(at::kLong).device(device);
  // torch.compile knows only the overload that takes no generator.
  return generator ? at::randint(0, kKeys, sizes, generator, options)
                   : at::randint(0, kKeys, sizes, options);
}

// A key for each member of some lists, with one draw on each of their devices.
std::vector<Tensor> draw_for_members(c10::ArrayRef<at::Device> devices,
                                     const std::optional<at::Generator>& generator) {
  std::unordered_map<at::Device, std::vector<Tensor>> drawn;
  std::vector<Tensor> keys;
  for (const at::Device device : devices) {
    std::vector<Tensor>& own = drawn[device];
    if (own.empty()) own = draw_keys({std::ssize(devices)}, device, generator).unbind();
    keys.push_back(own[keys.size()]);
  }
  return keys;
}

// The keyed form also takes the key, and if it is pointwise, the number of axes. Both come after
// the op's own arguments, and ahead of any `out`.
void call_with_key(const Overload& keyed, Stack& stack) {
  const bool is_pointwise = keyed.op.body == Body::pointwise;
  const auto end = stack.end() - (keyed.mode == Mode::out ? keyed.op.results : 0);
  c10::SmallVector<at::Device, 1> devices(keyed.member ? 0 : 1, at::kCPU);
  int64_t axes = 0;
  std::optional<at::Generator> generator;
  for (auto each = end - (keyed.op.arguments - 1 - is_pointwise); each != stack.end(); ++each) {
    if (each->isGenerator()) generator = std::exchange(*each, IValue()).toGenerator();
    each_tensor(*each, [&](const Tensor& tensor, size_t member) {
      if (member == devices.size()) devices.push_back(at::kCPU);
      if (!is_host_number(tensor)) devices[member] = tensor.device();
      if (each < end) axes = std::max(axes, tensor.dim());
    });
  }
  const IValue added[] = {keyed.member ? IValue(draw_for_members(devices, generator))
                                       : IValue(draw_keys({}, devices[0], generator)),
                          axes};
  stack.insert(end, added, added + 1 + is_pointwise);
  keyed.handle.callBoxed(stack);
}

}  // namespace

void define_unkeyed(const Overload& keyed, const char* schema) {
  std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded};
  if (keyed.op.has_atomics) tags.push_back(at::Tag::nondeterministic_bitwise);
  if (keyed.op.waits) tags.push_back(at::Tag::cudagraph_unsafe);
  const c10::OperatorHandle handle = define_schema(torch::schema(schema), tags);
  // vmap must see the draw even if no argument is batched.
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {CompositeImplicitAutograd, FuncTorchVmapMode}) {
    implement(handle, key,
              boxed([&keyed](const auto&, auto, Stack& stack) { call_with_key(keyed, stack); }));
  }
}

void batch_seeded_composite(const Frame& frame, c10::DispatchKeySet keys) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !frame.op.derivative || !any_differentiable(frame, is_followed), "vmap: ", frame.op.name,
      " draws random numbers, and has derivatives of its own, which a batch of calls would lose; "
      "call it in a loop");
  composite_handlers(frame.overload).at(c10::DispatchKey::FuncTorchBatched)(frame, keys);
}

}  // namespace of
