// Tells Python when a tensor subclass is about to see one of the ops, so that DTensor's rules
// can wait until they may be needed.
#include <torch/library.h>

#include "runtime/torch/overload.h"

namespace of {
namespace {

// Returns whether it has no need of being called again.
std::atomic<bool (*)()> notify = nullptr;

class Notifying final : public c10::OperatorKernel {
 public:
  explicit Notifying(c10::SafeKernelFunction fallback) : fallback_(std::move(fallback)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    if (const auto function = notify.load(); function && function()) notify = nullptr;
    fallback_.callBoxed(handle, keys, stack);
  }

 private:
  const c10::SafeKernelFunction fallback_;
};

}  // namespace

void watch_subclasses(torch::Library& library, const Overload& overload) {
  const c10::DispatchKey key = c10::DispatchKey::Python;
  auto functor = std::make_unique<Notifying>(overload.handle.getComputedKernelForDispatchKey(key));
  library.impl(c10::toString(overload.handle.operator_name()).c_str(),
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(functor))));
}

}  // namespace of

extern "C" OF_EXPORT void opforge_set_notify(bool (*function)()) { of::notify = function; }

// A line for each overload that DTensor needs a rule for: its kind, and its name.
extern "C" OF_EXPORT const char* opforge_define_cuts() {
  static const std::string lines = [] {
    std::string found;
    for (const of::Overload* overload : of::defined_overloads()) {
      const of::Op& op = overload->op;
      if (op.body == of::Body::composite || op.shapes.has_unknowns) continue;
      if (overload->mode == of::Mode::out) continue;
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
