// What tracing needs of an op whose results' sizes depend on data. Only Python can make a new
// symbol, so the op's fake kernel is in loader.py, and calls the private op that is defined here.
#include <torch/library.h>

#include "runtime/torch/shaped/workspace.h"

namespace of {
namespace {

// Takes the op's arguments and the unknown lengths. Returns its results on meta tensors, and how
// many lengths this call has. Those that were not given are zero.
class WithLengths final : public c10::OperatorKernel {
 public:
  explicit WithLengths(const Overload& functional) : functional_(functional) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    const std::vector<c10::SymInt> lengths = torch::jit::pop(*stack).toSymIntVector();
    const Frame frame(functional_, *stack);
    Shapes shapes(frame, lengths);
    const Tensors results = TensorWorkspace(frame, shapes, at::kMeta).finish();
    frame.finish_with({std::vector<Tensor>(results.begin(), results.end()), shapes.unknowns()});
  }

 private:
  const Overload& functional_;
};

}  // namespace

void define_with_lengths(torch::Library& library, const Overload& functional) {
  const c10::FunctionSchema& own = functional.handle.schema();
  const std::string name = c10::str("_opforge_lengths_", functional.op.name);
  const c10::FunctionSchema rest =
      torch::schema("f(*, SymInt[] _opforge_lengths) -> (Tensor[], int)");
  std::vector<c10::Argument> arguments = own.arguments();
  arguments.push_back(rest.arguments()[0]);
  library.def(c10::FunctionSchema(name, own.overload_name(), arguments, rest.returns()));
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<WithLengths>(functional));
  library.impl(c10::toString(c10::OperatorName(name, own.overload_name())).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)));
}

}  // namespace of
