// The Autograd kernel of the ops that are not pointwise.
#include "runtime/torch/autograd.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "runtime/torch/tensors/node.h"

namespace of {
namespace {

void refuse_unstated(const Frame& frame) {
  for (const int position : frame.op.derivative->unstated) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !frame.any_at(position, needs_grad) && !frame.any_at(position, has_tangent), frame.op.name,
        ": there is no derivative for ", frame.overload.names[position],
        "; give a formula or non_differentiable in derivatives.yaml");
  }
}

std::atomic<bool (*)()> asks_if_exporting = nullptr;

// An exported program outlives the build, so it must not depend on what that chose to save.
bool should_save(const Frame& frame) {
  if (!frame.overload.saving || !frame.op.residuals.is_forward) return false;
  return any_differentiable(frame, needs_grad) && !is_exporting();
}

// For a call of `primal` or of its saving op, which under torch.func reaches each outer level.
void record_saving(const Frame& frame, const Overload& primal, c10::DispatchKeySet keys) {
  Stack values = frame.declared();
  const Frame own(primal, values), saving(*primal.saving, values);
  const auto node = record_results<FormulaNode>(own, [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    saving.redispatch(keys & c10::after_autograd_keyset);
  });
  if (node) node->save_residuals(saving);
  values.resize(frame.op.results);
  frame.finish_with(std::move(values));
}

}  // namespace

bool is_exporting() {
  const auto asks = asks_if_exporting.load();
  return asks && c10::impl::TorchDispatchModeTLS::any_modes_set() && asks();
}

void run_tensor_autograd(const Frame& frame, c10::DispatchKeySet keys) {
  if (frame.op.derivative) refuse_unstated(frame);
  if (frame.overload.primal) return record_saving(frame, *frame.overload.primal, keys);
  if (should_save(frame)) return record_saving(frame, frame.overload, keys);
  record<FormulaNode>(frame, keys);
}

}  // namespace of

extern "C" OF_EXPORT void opforge_set_is_exporting(bool (*function)()) {
  of::asks_if_exporting = function;
}
