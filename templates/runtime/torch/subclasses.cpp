// Tells Python when a tensor subclass is about to see one of the ops, so that DTensor's rules
// can wait until they may be needed.
#include "runtime/torch/registry.h"

namespace of {
namespace {

// Returns whether it has no need of being called again.
std::atomic<bool (*)()> notify = nullptr;

}  // namespace

void watch_subclasses(const Overload& overload) {
  const c10::DispatchKey key = c10::DispatchKey::Python;
  implement(overload.handle, key,
            boxed([fallback = overload.handle.getComputedKernelForDispatchKey(key)](
                      const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
              if (const auto function = notify.load(); function && function()) notify = nullptr;
              fallback.callBoxed(handle, keys, &stack);
            }));
}

}  // namespace of

extern "C" OF_EXPORT void opforge_set_notify(bool (*function)()) { of::notify = function; }

// A line for each overload that DTensor needs a rule for: its kind, and its name.
extern "C" OF_EXPORT const char* opforge_define_cuts() {
  static const std::string lines = [] {
    std::string found = c10::str("sum ", of::own_op("_opforge_sum").operator_name(), "\n");
    for (const of::Overload* overload : of::defined_overloads()) {
      const of::Op& op = overload->op;
      if (op.body == of::Body::composite || op.shapes.has_unknowns) continue;
      if (overload->mode == of::Mode::out || overload->mode == of::Mode::mutating) continue;
      const bool is_shaped = op.body == of::Body::kernel;
      if (is_shaped && overload->mode == of::Mode::functional) of::define_cuts(*overload);
      found += c10::str(is_shaped               ? "kernel"
                        : overload->is_backward ? "backward"
                                                : "pointwise",
                        " ", overload->handle.operator_name(), "\n");
    }
    return found;
  }();
  return lines.c_str();
}
