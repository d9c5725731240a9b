// A private op that says how one call of a shaped kernel may be divided among machines.
#include "runtime/torch/registry.h"
#include "runtime/torch/shaped/shapes.h"

namespace of {
namespace {

// Returns a row for each way, with a dimension, kWhole or kSummed for each argument and result.
void find_cuts(const Frame& frame) {
  repeat_lone_items(frame);
  supply_residuals(frame, c10::DispatchKeySet(c10::DispatchKey::Meta));
  const Shapes shapes(frame);
  std::vector<std::vector<int64_t>> rows;
  for (const std::vector<int>& cut : frame.op.cuts) {
    // A group of axes can be cut along any one of them.
    for (int nth = 0;; ++nth) {
      std::vector<int64_t> row(cut.begin(), cut.end());
      bool exists = true;
      for (size_t at = 0; at < cut.size() && exists; ++at) {
        if (cut[at] < 0 || !shapes.slots()[at].is_declared) continue;
        const Slot& slot = shapes.slots()[at];
        const Slot::Axis& axis = slot.axes[cut[at]];
        if ((exists = nth < axis.count)) row[at] = slot.dimensions[axis.first + nth];
      }
      if (!exists) break;
      rows.push_back(std::move(row));
    }
  }
  frame.finish_with({IValue(rows)});
}

}  // namespace

void define_cuts(const Overload& functional) {
  implement(define_private(functional, "cuts", "f() -> int[][]"),
            c10::DispatchKey::CompositeImplicitAutograd,
            boxed([&](const auto&, auto, Stack& stack) { find_cuts(Frame(functional, stack)); }));
}

}  // namespace of
