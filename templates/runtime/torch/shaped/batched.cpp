// vmap of a shaped kernel: one call for each member of the batch.
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "runtime/torch/overload.h"

namespace of {

void run_kernel_batched(const Frame& frame, c10::DispatchKeySet keys) {
  namespace functorch = at::functorch;
  const int64_t level = vmap_level(frame);
  const auto is_batched = [&](const Tensor& t) { return functorch::isBatchedAtLevel(t, level); };
  const bool participates = frame.any_tensor(is_batched);
  const bool is_mutating = frame.overload.mode == Mode::mutating;
  if (participates && frame.overload.mode != Mode::functional && !is_mutating)
    return write_batched(frame, keys);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  if (!participates) return frame.dispatch();

  Stack arguments = frame.declared();
  // The members write to copies, so that the failure of a later one loses nothing.
  std::vector<std::pair<Tensor, Tensor>> copies;
  if (is_mutating) check_batched_writes(frame, level);
  std::map<int, std::vector<Tensor>> members;
  Tensor batch;
  for (const int position : frame.op.operands) {
    if (!frame.tensor(position) || !is_batched(*frame.tensor(position))) continue;
    const auto [whole, axis] = functorch::unwrapTensorAtLevel(*frame.tensor(position), level);
    batch = whole.movedim(*axis, 0);
    if (std::ranges::count(frame.op.written, position))
      batch = copies.emplace_back(batch, batch.clone()).second;
    members[position] = batch.unbind();
    // An empty batch has no member to take the results' shapes from.
    if (batch.size(0) == 0)
      arguments[position] = at::empty_symint(batch.sym_sizes().slice(1), batch.options());
  }

  Tensors results;
  if (batch.size(0) == 0) {
    for (const int position : frame.op.operands)
      replace_tensors(arguments[position], [](const Tensor& t) { return t.to(at::kMeta); });
    const Frame empty(frame.overload, arguments);
    empty.dispatch();
    for (int i = 0; i < frame.op.results; ++i) {
      const IValue& result = empty.returned(i);
      if (!is_present(result)) {
        results.emplace_back();
        continue;
      }
      c10::SymDimVector sizes{0};
      sizes.append(result.toTensor().sym_sizes().begin(), result.toTensor().sym_sizes().end());
      results.push_back(
          at::empty_symint(sizes, result.toTensor().options().device(batch.device())));
    }
  } else {
    std::vector<std::vector<Tensor>> parts(frame.op.results);
    for (int64_t member = 0; member < batch.size(0); ++member) {
      Stack stack = arguments;
      for (const auto& [position, tensors] : members) stack[position] = tensors[member];
      const Frame own(frame.overload, stack);
      own.dispatch();
      for (int i = 0; i < frame.op.results; ++i) {
        if (is_present(own.returned(i))) parts[i].push_back(own.result(i));
      }
    }
    for (const auto& tensors : parts)
      results.push_back(tensors.empty() ? Tensor() : at::stack(tensors));
  }
  for (const auto& [target, copy] : copies) target.copy_(copy);
  for (Tensor& result : results) {
    if (result.defined()) result = functorch::makeBatched(result, std::optional<int64_t>(0), level);
  }
  frame.finish(std::move(results));
}

}  // namespace of
