// The residuals of a backward whose forward has saved none: one that was in place, was exported,
// or gave a tangent. See Note [Residuals] in opforge's transform/autodiff/residuals.py.
#include "runtime/torch/overload.h"

namespace of {

void supply_residuals(const Frame& frame, c10::DispatchKeySet keys) {
  const Residuals& residuals = frame.op.residuals;
  const int first = frame.op.arguments - residuals.count;
  if (!residuals.count || residuals.is_forward || frame.tensor(first)) return;
  const Overload& saving = *frame.overload.saving;
  Stack values = frame.declared();
  values.resize(saving.op.arguments);
  try {
    saving.handle.redispatchBoxed(keys, &values);
  } catch (const c10::NotImplementedError&) {
    // Only the backward takes halves that a tangent has widened, and it then needs no residuals.
    return;
  }
  for (int i = 0; i < residuals.count; ++i)
    frame[first + i] = std::move(values[values.size() - residuals.count + i]);
}

}  // namespace of
