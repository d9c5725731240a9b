// A private op that says how one call of a shaped kernel may be divided among machines.
#include <torch/library.h>

#include "runtime/torch/shaped/shapes.h"

namespace of {
namespace {

// Returns a row for each way, with a dimension, kWhole or kSummed for each argument and result.
class Cuts final : public c10::OperatorKernel {
 public:
  explicit Cuts(const Overload& functional) : functional_(functional) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    const Frame frame(functional_, *stack);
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

 private:
  const Overload& functional_;
};

}  // namespace

void define_cuts(const Overload& functional) {
  const c10::FunctionSchema& own = functional.handle.schema();
  const c10::OperatorName name(c10::str("_opforge_cuts_", functional.op.name), own.overload_name());
  auto& library = *new torch::Library(torch::Library::FRAGMENT, std::string(*own.getNamespace()),
                                      std::nullopt, __FILE__, __LINE__);
  library.def(c10::FunctionSchema(name.name, name.overload_name, own.arguments(),
                                  torch::schema("f() -> int[][]").returns()));
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Cuts>(functional));
  library.impl(c10::toString(name).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, std::move(kernel)));
}

}  // namespace of
