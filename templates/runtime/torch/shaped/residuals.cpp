// The residuals of a backward that has been given none. Its forward was in place or was exported,
// or a saved result has changed. See Note [Residuals] in opforge's transform/autodiff/residuals.py.
#include "runtime/torch/overload.h"

namespace of {

void supply_residuals(const Frame& frame, c10::DispatchKeySet keys) {
  const Residuals& residuals = frame.op.residuals;
  int position = frame.op.arguments - residuals.results.size();
  if (!residuals.schema || residuals.is_forward || frame.tensor(position)) return;
  const Overload& saving = *frame.overload.saving;
  Stack values = frame.declared();
  values.resize(saving.op.arguments);
  try {
    saving.handle.redispatchBoxed(keys, &values);
  } catch (const c10::NotImplementedError&) {
    // Only the backward takes halves that a tangent has widened, and it then needs no residuals.
    return;
  }
  for (const int result : residuals.results) frame[position++] = std::move(values[result]);
}

}  // namespace of
