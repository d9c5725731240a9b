// Puts ops into the dispatcher.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "runtime/cuda/faults.h"
#include "runtime/torch/overload.h"

namespace of {
namespace {

using c10::DispatchKey;

// The ops that need a fake kernel from Python, each after a space.
std::string ops_with_unknowns;
std::vector<const Overload*> every_overload;

class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(const Overload& overload, Handler handler) : overload_(overload), handler_(handler) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    handler_(Frame(overload_, *stack), keys);
  }

 private:
  const Overload& overload_;
  const Handler handler_;
};

Handlers on_every_device(Handler handler) {
  return {{DispatchKey::CPU, handler}, {DispatchKey::CUDA, handler}, {DispatchKey::Meta, handler}};
}

// The kernels that depend on the kind of body.
Handlers body_handlers(const Overload& overload) {
  Handlers handlers;
  switch (overload.op.body) {
    case Body::pointwise:
      handlers = on_every_device(run_pointwise);
      handlers[DispatchKey::Autograd] = run_autograd;
      handlers[DispatchKey::FuncTorchBatched] = run_batched;
      break;
    case Body::kernel:
      handlers = on_every_device(run_kernel);
      handlers[DispatchKey::Autograd] = run_tensor_autograd;
      handlers[DispatchKey::FuncTorchBatched] = run_kernel_batched;
      if (overload.op.shapes.has_unknowns) handlers.erase(DispatchKey::Meta);
      break;
    case Body::composite:
      handlers = composite_handlers(overload);
      break;
  }
  return handlers;
}

Handlers all_handlers(const Overload& overload) {
  if (overload.is_backward) return on_every_device(run_pointwise);
  Handlers handlers = body_handlers(overload);
  if (overload.op.handwritten.cpu) handlers[DispatchKey::CPU] = run_handwritten;
  if (overload.op.handwritten.cuda) handlers[DispatchKey::CUDA] = run_handwritten;
  if (overload.mode != Mode::functional) {
    handlers[DispatchKey::ADInplaceOrView] = bump_versions;
    handlers[DispatchKey::Functionalize] = functionalize;
  } else if (overload.op.autocast != Autocast::none) {
    handlers[DispatchKey::AutocastCPU] = handlers[DispatchKey::AutocastCUDA] = run_autocast;
  }
  return handlers;
}

// What is allocated here is never freed: autograd nodes and fault records point into it,
// and may outlive static destructors.
Overload& define_overload(torch::Library& library, const char* space, const Op& op,
                          const char* text, Mode mode, bool is_backward) {
  c10::FunctionSchema schema = torch::schema(text);
  const c10::OperatorName local = schema.operator_name();
  const std::string name = c10::toString(local);
  std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  if (op.body == Body::pointwise && mode == Mode::functional && !is_backward)
    tags.push_back(at::Tag::pointwise);
  if (op.shapes.has_unknowns) tags.push_back(at::Tag::dynamic_output_shape);
  if (op.has_atomics) tags.push_back(at::Tag::nondeterministic_bitwise);
  library.def(std::move(schema), std::as_const(tags));

  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      (space + ("::" + local.name)).c_str(), local.overload_name.c_str());
  Overload& overload = *new Overload{op, mode, handle, is_backward, op.operands};
  for (const c10::Argument& argument : handle.schema().arguments()) {
    overload.names.push_back(argument.name().c_str());
  }
  if (mode == Mode::inplace) {
    std::rotate(overload.names.begin(), overload.names.begin() + 1,
                overload.names.begin() + op.target + 1);
  }
  for (int i = 0; is_backward && i < 2 * op.results; ++i)
    overload.operands.push_back(op.arguments + i);

  for (const auto& [key, handler] : all_handlers(overload)) {
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(overload, handler));
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  }
  if (is_backward) {
    library.impl(name.c_str(), torch::dispatch(DispatchKey::Autograd,
                                               torch::autograd::autogradNotImplementedFallback()));
  }
  if (op.body != Body::composite) watch_subclasses(library, overload);
  every_overload.push_back(&overload);
  return overload;
}

}  // namespace

const std::vector<const Overload*>& defined_overloads() { return every_overload; }

const char* error_of(const std::function<std::string()>& function) {
  thread_local std::string text;
  try {
    text = function();
  } catch (const c10::Error& error) {
    text = error.what_without_backtrace();
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

void define(const char* space, Op description) {
  static auto& library =
      *new torch::Library(torch::Library::DEF, space, std::nullopt, __FILE__, __LINE__);
  const Op& op = *new Op(std::move(description));
  std::map<DispatchKey, c10::OperatorHandle> handwritten;
  for (const auto& [key, kernel] : {std::pair(DispatchKey::CPU, op.handwritten.cpu),
                                    std::pair(DispatchKey::CUDA, op.handwritten.cuda)}) {
    if (kernel) handwritten.emplace(key, define_handwritten(library, space, op, key, kernel));
  }
  std::vector<Overload*> overloads;
  for (const Form& form : op.forms) {
    Overload& overload = define_overload(library, space, op, form.schema, form.mode, false);
    overloads.push_back(&overload);
    overload.functional = overloads[form.functional];
    overload.handwritten = handwritten;
    if (op.shapes.has_unknowns && form.mode == Mode::functional) {
      define_with_lengths(library, overload);
      ops_with_unknowns += " " + c10::toString(overload.handle.operator_name());
    }
    if (form.backward_schema) {
      overload.backward =
          &define_overload(library, space, op, form.backward_schema, Mode::functional, true);
    }
  }
}

}  // namespace of

extern "C" OF_EXPORT const char* opforge_ops_with_unknowns() {
  return of::ops_with_unknowns.c_str();
}

// The Python package also calls these two. Each returns what went wrong, or an empty text.

extern "C" OF_EXPORT const char* opforge_define_ops() {
  static const std::string error = of::error_of([] { return of::define_ops(), ""; });
  return error.c_str();
}

extern "C" OF_EXPORT const char* opforge_take_fault() {
  return of::error_of(
      [] { return of::cuda::take_fault ? of::cuda::take_fault(/*wait=*/true) : ""; });
}
