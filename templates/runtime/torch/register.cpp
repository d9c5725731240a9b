// Puts ops into the dispatcher.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "runtime/torch/registry.h"
#include "runtime/torch/unbroadcast.h"

namespace of {
namespace {

using c10::DispatchKey;

// What is allocated in this file is never freed: autograd nodes and fault records point into it,
// and may outlive static destructors.
const char* own_namespace = nullptr;
torch::Library* library = nullptr;
auto& definition_error = *new std::string();
auto& every_overload = *new std::vector<const Overload*>();

Handlers on_every_device(Handler handler) {
  return {{DispatchKey::CPU, handler}, {DispatchKey::CUDA, handler}, {DispatchKey::Meta, handler}};
}

// The kernels that depend on the kind of body.
Handlers body_handlers(const Overload& overload) {
  if (overload.member) return foreach_handlers(overload);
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
      if (overload.op.draws) handlers[DispatchKey::FuncTorchVmapMode] = batch_seeded_composite;
      break;
  }
  return handlers;
}

Handlers all_handlers(const Overload& overload) {
  if (overload.is_backward) return on_every_device(run_pointwise);
  Handlers handlers = body_handlers(overload);
  if (overload.op.handwritten.cpu) handlers[DispatchKey::CPU] = run_handwritten;
  if (overload.op.handwritten.cuda) handlers[DispatchKey::CUDA] = run_handwritten;
  if (overload.mode == Mode::mutating && overload.op.body == Body::composite) return handlers;
  if (overload.mode != Mode::functional) {
    handlers[DispatchKey::ADInplaceOrView] = bump_versions;
    handlers.emplace(DispatchKey::Functionalize, functionalize);
  } else if (overload.op.autocast != Autocast::none) {
    handlers.emplace(DispatchKey::AutocastCPU, run_autocast);
    handlers.emplace(DispatchKey::AutocastCUDA, run_autocast);
  }
  return handlers;
}

bool is_dtype(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.real_type();
  const bool is_optional = type->kind() == c10::OptionalType::Kind;
  return (is_optional ? type->containedType(0) : type)->kind() == c10::ScalarTypeType::Kind;
}

Overload& define_overload(const Op& op, const char* schema, Mode mode, bool is_backward,
                          const Overload* member = nullptr) {
  std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  if (op.body == Body::pointwise && mode == Mode::functional && !is_backward && !member &&
      !op.draws)
    tags.push_back(at::Tag::pointwise);
  if (op.shapes.has_unknowns) tags.push_back(at::Tag::dynamic_output_shape);
  if (op.has_atomics) tags.push_back(at::Tag::nondeterministic_bitwise);
  if (op.draws && op.unkeyed.empty()) tags.push_back(at::Tag::nondeterministic_seeded);
  if (op.waits) tags.push_back(at::Tag::cudagraph_unsafe);

  const c10::OperatorHandle handle = define_schema(torch::schema(schema), tags);
  Overload& overload = *new Overload{op, mode, handle, is_backward, op.operands};
  overload.member = member;
  for (const c10::Argument& argument : handle.schema().arguments()) {
    overload.names.push_back(argument.name().c_str());
  }
  if (mode == Mode::inplace) {
    std::rotate(overload.names.begin(), overload.names.begin() + 1,
                overload.names.begin() + op.target + 1);
  }
  for (int position = 0; position < op.arguments; ++position) {
    const c10::FunctionSchema& own = handle.schema();
    const int at = *own.argumentIndexWithName(overload.names[position]);
    if (const int length = own.arguments()[at].N().value_or(0); length > 1)
      overload.sized_lists.emplace_back(position, length);
    if (is_dtype(own.arguments()[at])) overload.dtype_arguments.push_back(position);
  }
  for (int i = 0; is_backward && i < 2 * op.results; ++i)
    overload.operands.push_back(op.arguments + i);

  for (const auto& [key, handler] : all_handlers(overload)) {
    implement(
        handle, key,
        boxed([&overload, run = handler](const auto&, c10::DispatchKeySet keys, Stack& stack) {
          const Frame frame(overload, stack);
          repeat_lone_items(frame);
          run(frame, keys);
        }));
  }
  if (is_backward)
    implement(handle, DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  if (member) return overload;
  if (!op.returns.empty()) overload.returns = op.returns;
  if (op.is_batched) return overload;
  if (op.body != Body::composite) watch_subclasses(overload);
  every_overload.push_back(&overload);
  return overload;
}

void define_handwritten(Overload& functional, DispatchKey key, torch::CppFunction (*kernel)()) {
  if (!kernel) return;
  const c10::OperatorHandle handle = define_private(functional, c10::toString(key));
  implement(handle, key, kernel());
  functional.handwritten.emplace(key, handle);
}

// See Note [The batched op]. A host that reads sizes back, or a hand-written kernel, can have none.
Overload* define_batched(Overload& plain, const char* schema) {
  if (plain.op.body != Body::kernel || plain.op.waits || !plain.handwritten.empty()) return nullptr;
  if (plain.saving && plain.saving->op.waits) return nullptr;
  Op& op = *new Op(plain.op);
  op.is_batched = true;
  const std::string own = c10::str("_opforge_batched_", schema);
  Overload& batched = define_overload(op, own.c_str(), plain.mode, /*is_backward=*/false);
  plain.batched = batched.batched = batched.functional = &batched;
  if (plain.saving) batched.saving = plain.saving->batched;
  if (plain.primal) batched.primal = plain.primal->batched;
  return &batched;
}

// The op that saves runs the same kernel, and takes more of its tensors as results.
Overload* define_saving(Overload& functional) {
  const Residuals& residuals = functional.op.residuals;
  if (!residuals.is_forward) {
    functional.saving = *std::ranges::find_if(every_overload, [&](const Overload* each) {
      return each->primal && std::string_view(each->op.residuals.schema) == residuals.schema;
    });
    return nullptr;
  }
  Op& op = *new Op(functional.op);
  op.results += residuals.added;
  op.cuts = residuals.cuts;
  op.autocast = Autocast::none;
  op.replaces = nullptr;
  Overload& saving = define_overload(op, residuals.schema, Mode::functional, /*is_backward=*/false);
  saving.functional = functional.saving = &saving;
  saving.primal = &functional;
  return &saving;
}

}  // namespace

const char* library_name() { return own_namespace; }

c10::OperatorHandle define_schema(c10::FunctionSchema schema, const std::vector<at::Tag>& tags) {
  const c10::OperatorName local = schema.operator_name();
  library->def(std::move(schema), tags);
  return own_op(local.name, local.overload_name.c_str());
}

c10::OperatorHandle own_op(std::string_view name, const char* overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(c10::str(own_namespace, "::", name).c_str(),
                                                        overload);
}

void implement(const c10::OperatorHandle& handle, DispatchKey key, torch::CppFunction kernel) {
  library->impl(c10::toString(handle.operator_name()).c_str(),
                torch::dispatch(key, std::move(kernel)));
}

c10::OperatorHandle define_private(const Overload& functional, std::string_view purpose,
                                   const char* amendment) {
  const c10::FunctionSchema& own = functional.handle.schema();
  std::vector<c10::Argument> arguments = own.arguments(), results = own.returns();
  if (amendment) {
    const c10::FunctionSchema more = torch::schema(amendment);
    arguments.insert(arguments.end(), more.arguments().begin(), more.arguments().end());
    results = more.returns();
  }
  const std::string name = own.name().substr(own.name().rfind(':') + 1);
  c10::FunctionSchema schema(c10::str("_opforge_", purpose, "_", name), own.overload_name(),
                             std::move(arguments), std::move(results));
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  return define_schema(std::move(schema), /*tags=*/{});
}

void repeat_lone_items(const Frame& frame) {
  for (const auto& [position, length] : frame.overload.sized_lists) {
    IValue& value = frame[position];
    if (!value.isList() || value.toListRef().size() != 1) continue;
    // The caller's own list is left as it is.
    c10::impl::GenericList items = value.toList().copy();
    items.resize(length, value.toListRef()[0]);
    value = std::move(items);
  }
}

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

bool define_library(const char* name, void (*define_ops)()) {
  own_namespace = name;
  definition_error = error_of([&] {
    load_cpu_kernels();
    library = new torch::Library(torch::Library::DEF, name, std::nullopt, __FILE__, __LINE__);
    define_sum();
    define_ops();
    return "";
  });
  if (definition_error.empty()) return true;
  // An exception would end the process, and a program without Python has no other way to hear.
  std::fprintf(stderr, "%s cannot register its ops: %s\n", name, definition_error.c_str());
  return false;
}

void define(Op description) {
  const Op& op = *new Op(std::move(description));
  std::vector<Overload*> overloads;
  for (const Form& form : op.forms) {
    const Overload* member = form.member ? overloads[*form.member] : nullptr;
    Overload& overload = define_overload(op, form.schema, form.mode, /*is_backward=*/false, member);
    overloads.push_back(&overload);
    overload.functional = overloads[form.functional];
    if (overloads.size() == 1) {
      define_handwritten(overload, DispatchKey::CPU, op.handwritten.cpu);
      define_handwritten(overload, DispatchKey::CUDA, op.handwritten.cuda);
    }
    overload.handwritten = overloads[0]->handwritten;
    const bool is_direct = op.body != Body::composite && overload.handwritten.empty();
    if (is_direct && (form.mode == Mode::inplace || form.mode == Mode::mutating))
      define_writers(overload, body_handlers(overload).at(DispatchKey::CPU));
    if (op.shapes.has_unknowns && form.mode == Mode::functional) define_with_lengths(overload);
    if (!op.unkeyed.empty()) define_unkeyed(overload, op.unkeyed[overloads.size() - 1]);
    if (form.backward_schema) {
      overload.backward =
          &define_overload(op, form.backward_schema, Mode::functional, /*is_backward=*/true);
    }
  }
  Overload* saving = op.residuals.schema ? define_saving(*overloads[0]) : nullptr;
  Overload* batched = define_batched(*overloads[0], op.forms[0].schema);
  if (batched && saving) batched->saving = define_batched(*saving, op.residuals.schema);
}

}  // namespace of

// The ops that need a fake kernel from Python, each after a space.
extern "C" OF_EXPORT const char* opforge_ops_with_unknowns() {
  return of::error_of([] {
    std::string names;
    for (const of::Overload* overload : of::defined_overloads()) {
      if (overload->op.shapes.has_unknowns && overload->mode == of::Mode::functional)
        names += " " + c10::toString(overload->handle.operator_name());
    }
    return names;
  });
}

// Why loading has not registered the ops, or an empty text.
extern "C" OF_EXPORT const char* opforge_definition_error() { return of::definition_error.c_str(); }
