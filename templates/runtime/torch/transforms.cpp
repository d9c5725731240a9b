// The kernels that rewrite a call's arguments and start it again: vmap and autocast.
#include <ATen/functorch/PlumbingHelper.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/compat.h"
#include "runtime/torch/targets.h"

namespace of {

int64_t vmap_level(const Frame& frame) {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, frame.op.name,
              ": a tensor has escaped from the function that vmap was applied to");
  return layer->layerId();
}

void check_batched_writes(const Frame& frame, int64_t level) {
  const auto is_shared = [&](const Tensor& t) {
    return !at::functorch::isBatchedAtLevel(t, level);
  };
  for (const int position : frame.targets()) {
    TORCH_CHECK(!frame.any_at(position, is_shared), "vmap: ", frame.op.name, " cannot write to ",
                frame.overload.names[position], ", which is not batched when another argument is");
  }
  Stack stack = frame.given();
  const Frame wholes(frame.overload, stack);
  for (const int position : frame.op.operands) {
    replace_tensors(wholes[position], [&](const Tensor& tensor) {
      return std::get<0>(at::functorch::unwrapTensorAtLevel(tensor, level));
    });
  }
  check_written(wholes);
}

void run_batched(const Frame& frame, c10::DispatchKeySet) {
  namespace functorch = at::functorch;
  const int64_t level = vmap_level(frame);
  const auto is_batched = [&](const Tensor& tensor) {
    return functorch::isBatchedAtLevel(tensor, level);
  };
  const bool participates = frame.any_tensor(is_batched);
  if (participates && frame.overload.mode == Mode::out)
    return write_through_functional(frame, frame.declared());
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  if (!participates) return frame.dispatch();

  const bool is_inplace = frame.overload.mode == Mode::inplace;
  if (frame.overload.mode == Mode::mutating) check_batched_writes(frame, level);
  const Stack given = frame.declared();
  const auto positions = frame.targets();
  const Tensors targets = frame.target_tensors();
  int64_t rank = 0;
  frame.any_tensor(
      [&](const Tensor& tensor) { return rank = std::max(rank, tensor.dim()), false; });
  // The members of lists share a count of axes, which must not reach the batch's.
  if (IValue& axes = frame[frame.op.arguments - 1]; frame.op.draws)
    axes = std::min(axes.toInt(), rank);
  for (const Tensor& target : targets) {
    TORCH_CHECK(is_batched(target), "vmap: ", frame.op.name,
                " cannot write in place to a tensor that is not batched when another argument is");
    TORCH_CHECK(target.dim() == rank, frame.op.name, ": output with shape ", target.sym_sizes(),
                " doesn't match the broadcast shape");
  }

  // A 0-d tensor counts for less in promotion, and its batch axis would hide that it is one.
  const DType dtype = promoted_dtype(frame);
  const bool promotes =
      frame.any_tensor([&](const Tensor& t) { return is_batched(t) && t.dim() == 0; });
  // A batch of numbers keeps its digits beside halves only if the whole call is in float32.
  const auto is_wide = [&](int position) {
    return !frame.op.declared_at(position) &&
           frame.any_at(position, [&](const Tensor& t) { return is_wide_number(t, dtype); });
  };
  const bool widens = promotes && std::ranges::count(frame.op.dtypes, f32) &&
                      std::ranges::any_of(frame.op.operands, is_wide);
  const at::ScalarType type = scalar_type(widens ? f32 : dtype);
  for (const int position : frame.op.operands) {
    if (!frame.tensor(position)) continue;
    auto [tensor, axis] = functorch::unwrapTensorAtLevel(*frame.tensor(position), level);
    if (axis) tensor = tensor.movedim(*axis, 0);
    while (axis && tensor.dim() <= rank) tensor = tensor.unsqueeze(1);
    const bool stays = std::ranges::count(positions, position) || frame.op.declared_at(position);
    frame[position] = promotes && !stays ? tensor.to(type) : tensor;
  }
  frame.dispatch();
  for (const int position : frame.op.returns) {
    if (position < frame.op.arguments) frame.returned_from(position) = given[position];
  }
  for (int i = 0; i < frame.op.results; ++i) {
    Tensor& result = frame.result(i);
    if (widens && !is_inplace) result = result.to(type_at(frame.op, frame.op.arguments + i, dtype));
    result =
        is_inplace ? targets[i] : functorch::makeBatched(result, std::optional<int64_t>(0), level);
  }
}

void run_autocast(const Frame& frame, c10::DispatchKeySet keys) {
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  const c10::DeviceType device = key == c10::DispatchKey::AutocastCUDA ? at::kCUDA : at::kCPU;
  const c10::impl::ExcludeDispatchKeyGuard guard(key);
  const auto is_f32 = [&](const Tensor& tensor) {
    return tensor.device().type() == device && tensor.scalar_type() == at::kFloat;
  };
  const auto gives_f32 = [&](int position) {
    return !frame.op.declared_at(position) && frame.any_at(position, is_f32);
  };
  const bool widens =
      frame.op.autocast == Autocast::float32 ||
      (frame.op.autocast == Autocast::promote && std::ranges::any_of(frame.op.operands, gives_f32));
  const at::ScalarType type = widens ? at::kFloat : at::autocast::get_autocast_dtype(device);
  for (const int position : frame.op.operands) {
    if (frame.op.declared_at(position)) continue;
    replace_tensors(frame[position], [&](const Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, device);
    });
  }
  frame.dispatch();
}

}  // namespace of
