// The private ops through which traced programs write to a caller's tensors.
//
// Note [Writes in traced programs]
// A compiler first makes a program functional. torch.compile then puts a write back in place, but
// only for an op that returns no argument and has no Functionalize kernel. So each form that writes
// has such a twin, its *writer*, which mutation.py puts in its place while torch.compile traces.
// torch.func.functionalize needs a kernel, and that calls a functional op: for an in-place form the
// op itself, and for written arguments the *copier*, which also returns their new values.
#include "runtime/torch/autograd.h"
#include "runtime/torch/registry.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

c10::OperatorHandle define_twin(const Overload& form, const char* purpose, bool writes,
                                std::vector<c10::Argument> results) {
  const c10::FunctionSchema& own = form.handle.schema();
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& each : own.arguments()) {
    // torch.compile passes arguments by name, and warns of these two.
    const bool is_awkward = each.name() == "self" || each.name() == "self_";
    arguments.emplace_back(
        is_awkward ? "opforge_" + each.name() : each.name(), each.type(), each.real_type(),
        each.N(), each.default_value(), each.kwarg_only(),
        writes && each.alias_info() ? std::optional(*each.alias_info()) : std::nullopt);
  }
  std::string name = own.name().substr(own.name().find("::") + 2);
  if (form.mode == Mode::inplace) name.pop_back();
  c10::FunctionSchema schema(c10::str("_opforge_", purpose, "_", name), own.overload_name(),
                             std::move(arguments), std::move(results));
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  if (form.op.has_atomics) tags.push_back(at::Tag::nondeterministic_bitwise);
  if (form.op.waits) tags.push_back(at::Tag::cudagraph_unsafe);
  return define_schema(std::move(schema), tags);
}

void define_writer(const Overload& form, Handler run) {
  const bool is_inplace = form.mode == Mode::inplace;
  const std::vector<c10::Argument> results(is_inplace ? 0 : form.op.results, c10::Argument());
  Overload& twin = *new Overload(form);
  twin.handle = define_twin(form, is_inplace ? "inplace" : "write", /*writes=*/true, results);
  twin.returns = is_inplace ? std::optional(std::vector<int>()) : std::nullopt;
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {CPU, CUDA, Meta}) {
    implement(twin.handle, key,
              boxed([&twin, run](const auto&, c10::DispatchKeySet keys, Stack& stack) {
                const Frame frame(twin, stack);
                repeat_lone_items(frame);
                // In a functional program an input holds the values from before the write. The
                // compiler may have dropped the clone that kept it apart from a target.
                unshare_inputs(frame);
                run(frame, keys);
              }));
  }
}

// Leaves a list of the results, and then of the written arguments' new values.
void run_on_copies(const Frame& frame) {
  for (const int position : frame.targets())
    replace_tensors(frame[position], [](const Tensor& target) { return target.clone(); });
  const Tensors copies = frame.target_tensors();
  frame.dispatch();
  std::vector<Tensor> tensors;
  for (int i = 0; i < frame.op.results; ++i)
    each_tensor(frame.returned(i), [&](const Tensor& result, int) { tensors.push_back(result); });
  tensors.insert(tensors.end(), copies.begin(), copies.end());
  frame.finish_with({IValue(tensors)});
}

void define_copier(Overload& form) {
  form.copier =
      define_twin(form, "copy", /*writes=*/false, {c10::Argument("", c10::ListType::ofTensors())});
  implement(*form.copier, c10::DispatchKey::CompositeExplicitAutograd,
            boxed([&form](const auto&, auto, Stack& stack) { run_on_copies(Frame(form, stack)); }));
  implement(*form.copier, c10::DispatchKey::Autograd,
            boxed([&form](const auto& handle, c10::DispatchKeySet keys, Stack& stack) {
              const Frame frame(form, stack);
              // The op itself knows what to refuse.
              if (frame.any_tensor(needs_grad) || frame.any_tensor(has_tangent))
                return run_on_copies(frame);
              const at::AutoDispatchBelowAutograd guard;
              handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
            }));
}

}  // namespace

void define_writers(Overload& overload, Handler run) {
  // torch functionalizes no op that returns lists, so foreach.py traces such a call's members.
  const bool returns_lists = overload.member && !overload.handle.schema().returns().empty();
  if (!returns_lists) define_writer(overload, run);
  if (overload.mode == Mode::mutating) define_copier(overload);
}

void functionalize_mutating(const Frame& frame) {
  check_written(frame);
  Stack stack = frame.declared();
  frame.overload.copier->callBoxed(stack);
  const std::vector<Tensor> tensors = stack[0].toTensorVector();
  const Tensors targets = frame.target_tensors();
  auto next = tensors.end() - targets.size();
  const Tensors results(tensors.begin(), next);
  for (const Tensor& target : targets) target.copy_(*next++);
  frame.finish(results);
}

}  // namespace of
