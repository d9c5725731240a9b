// What tracing needs of an op whose results' sizes depend on data. Only Python can make a new
// symbol, so the op's fake kernel is in loader.py, and calls the private op that is defined here.
#include "runtime/torch/registry.h"
#include "runtime/torch/shaped/workspace.h"

namespace of {
namespace {

// Takes the op's arguments and the unknown lengths. Returns its results on meta tensors, and how
// many lengths this call has. Those that were not given are zero.
void run_with_lengths(const Overload& functional, Stack& stack) {
  const std::vector<c10::SymInt> lengths = torch::jit::pop(stack).toSymIntVector();
  const Frame frame(functional, stack);
  repeat_lone_items(frame);
  Shapes shapes(frame, lengths);
  const Tensors results = TensorWorkspace(frame, shapes, at::kMeta).finish();
  frame.finish_with({std::vector<Tensor>(results.begin(), results.end()), shapes.unknowns()});
}

}  // namespace

void define_with_lengths(const Overload& functional) {
  implement(
      define_private(functional, "lengths", "f(*, SymInt[] _opforge_lengths) -> (Tensor[], int)"),
      c10::DispatchKey::CompositeExplicitAutograd,
      boxed([&](const auto&, auto, Stack& stack) { run_with_lengths(functional, stack); }));
}

}  // namespace of
