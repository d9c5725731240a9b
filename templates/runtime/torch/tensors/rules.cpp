// Note [A rule is an op]
// torch.func takes its layers off a tensor only in the dispatcher, and refuses a C++
// autograd::Function. So a rule is applied by a private op. Under the last layer, that op's
// Autograd kernel calls ATen directly, so that tracers and tensor subclasses meet only torch's own
// ops.
#include "runtime/torch/tensors/rules.h"

#include <ATen/OpMathType.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/result_type.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/torch/autograd.h"
#include "runtime/torch/registry.h"
#include "runtime/torch/tensors/groups.h"

namespace of {
namespace {

std::map<std::string_view, const Rule*>& rules_by_name() {
  static std::map<std::string_view, const Rule*> rules;
  return rules;
}

// The number says whether the view is linear.
const Rule kView(
    "View", [](const Operands& x) { return x.a.alias(); }, nullptr,
    [](const Tensor& d, const Operands&) { return d; });

Tensor dispatch_rule(const Rule& rule, const Operands& x);

// Halves are differentiated in float32.
Tensor slope_of(const Rule& rule, int operand, const Tensor& d, Operands x) {
  if (&rule == &kView) return d;
  const at::ScalarType type = at::toOpMathType(d.scalar_type());
  for (Tensor* tensor : {&x.a, &x.b}) {
    if (tensor->defined()) *tensor = tensor->to(d.device(), type);
  }
  return rule.slopes[operand](d.to(type), x);
}

class RuleNode final : public torch::autograd::TraceableFunction {
 public:
  RuleNode(const Rule& rule, const Operands& x) : rule_(rule), number_(x.number) {
    set_next_edges(torch::autograd::collect_next_edges(rule.slopes[0] ? x.a : Tensor(), x.b));
  }

  void save(const Operands& x, const Tensor& result) {
    if (&rule_ == &kView) return;
    saved_[0] = {saves_result() ? result : x.a, /*is_output=*/saves_result()};
    saved_[1] = {x.b, /*is_output=*/false};
  }

  std::string name() const override { return c10::str(rule_.name, "Backward"); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& saved : saved_) saved.reset_data();
  }

  void compiled_args(CompiledNodeArgs& args) const override {
    args.collect(name());
    args.collect(number_);
    for (int i = 0; i < 2; ++i) {
      args.collect(task_should_compute_output(i));
      args.collect(saved_[i], i == 0 && saves_result());
    }
  }

  variable_list apply_with_saved(const variable_list& grads, SwapSavedVariables& swap) override {
    for (auto& saved : saved_) swap.before(saved);
    variable_list found = call_in_compiled_graph(*this, gradients(), grads, unpack(), swap);
    for (auto& saved : saved_) swap.after(saved);
    return found;
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return gradients()(grads, unpack());
  }

  bool saves_result() const { return rule_.reads == Rule::Reads::result; }

  Stack unpack() {
    Stack tensors;
    for (const auto& saved : saved_) {
      if (Tensor tensor = saved.unpack(getptr()); tensor.defined()) tensors.emplace_back(tensor);
    }
    return tensors;
  }

  // A compiled graph keeps this function, and outlives the node.
  GradientFunction gradients() const {
    const std::array wanted = {task_should_compute_output(0), task_should_compute_output(1)};
    return [&rule = rule_, number = number_, wanted](const auto& grads, const Stack& tensors) {
      const auto at = [&](size_t i) {
        return i < tensors.size() ? tensors[i].toTensor() : Tensor();
      };
      variable_list found(2);
      for (int i = 0; i < 2 && grads[0].defined(); ++i) {
        if (wanted[i]) found[i] = slope_of(rule, i, grads[0], {at(0), at(1), number});
      }
      return found;
    };
  }

  const Rule& rule_;
  const at::Scalar number_;
  torch::autograd::SavedVariable saved_[2];
};

Tensor tangent_of(const Rule& rule, const Operands& x, const Tensor& result) {
  const auto primal = [](const Tensor& t) {
    return has_tangent(t) ? t._fw_primal(/*level=*/0) : t;
  };
  if (&rule == &kView) {
    const Tensor& tangent = (x.number.toBool() ? x.a : x.b)._fw_grad(/*level=*/0);
    return tangent.defined() ? tangent.alias() : tangent;
  }
  const Operands read = {rule.reads == Rule::Reads::result ? result : primal(x.a),
                         x.b.defined() ? primal(x.b) : x.b, x.number};
  Tensor total;
  for (int i = 0; i < 2; ++i) {
    const Tensor& operand = i == 0 ? x.a : x.b;
    if (!operand.defined() || !has_tangent(operand)) continue;
    const Tensor d = operand._fw_grad(/*level=*/0).to(result.device(), result.scalar_type());
    const Tensor share = slope_of(rule, i, d.expand_symint(result.sym_sizes()), read);
    total = total.defined() ? total.add(share) : share;
  }
  return total.to(result.scalar_type());
}

// See Note [A rule is an op].
Tensor rule_below(const Rule& rule, const Operands& x) {
  return at::functorch::maybeCurrentDynamicLayer() ? dispatch_rule(rule, x) : rule.value(x);
}

Tensor record_rule(const Rule& rule, const Operands& x) {
  Tensor result;
  {
    const at::AutoDispatchBelowAutograd guard;
    result = rule_below(rule, x);
  }
  const auto either = [&](bool (*predicate)(const Tensor&)) {
    return predicate(x.a) || (x.b.defined() && predicate(x.b));
  };
  decltype(make_node<RuleNode>(rule, x)) node;
  if (either(needs_grad)) node = make_node<RuleNode>(rule, x);
  if (node) torch::autograd::set_history(result, node);
  if (either(has_tangent)) set_tangent(result, tangent_of(rule, x, result));
  // The result is saved with its tangent.
  if (node) node->save(x, result);
  return result;
}

Tensor track_view(const Rule& rule, const Operands& x) {
  Tensor result;
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    result = rule_below(rule, x);
  }
  return torch::autograd::as_view(x.a, result, /*is_bw_differentiable=*/true,
                                  /*is_fw_differentiable=*/true);
}

Tensor batch_rule(const Rule& rule, const Operands& given) {
  namespace functorch = at::functorch;
  const auto layer = functorch::maybeCurrentDynamicLayer();
  const int64_t level = layer->layerId();
  Operands x = given;
  const auto is_batched = [&](const Tensor& t) { return functorch::isBatchedAtLevel(t, level); };
  const bool participates = is_batched(x.a) || (x.b.defined() && is_batched(x.b));
  const int64_t rank = std::max(x.a.dim(), x.b.defined() ? x.b.dim() : 0);
  // A 0-d tensor counts for less in promotion, and its batch axis would hide that it is one.
  const at::ScalarType type = x.b.defined() ? at::result_type(x.a, x.b) : x.a.scalar_type();

  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  if (!participates) return dispatch_rule(rule, x);
  for (Tensor* operand : {&x.a, &x.b}) {
    if (!operand->defined()) continue;
    auto [tensor, axis] = functorch::unwrapTensorAtLevel(*operand, level);
    if (axis) tensor = tensor.movedim(*axis, 0);
    while (axis && tensor.dim() <= rank) tensor = tensor.unsqueeze(1);
    *operand = tensor.to(type);
  }
  if (&rule == &kView && x.a.dim() < x.b.dim()) x.a = x.a.expand_symint(x.b.sym_sizes());
  return functorch::makeBatched(dispatch_rule(rule, x), std::optional<int64_t>(0), level);
}

Tensor functionalize_view(const Rule&, const Operands& x) {
  const Tensor view = x.a.alias();
  replace_functional_value(view, x.b);
  return view;
}

c10::OperatorHandle define_rule_op(const char* name, bool is_view) {
  using c10::DispatchKey;
  const char* space = library_name();
  auto& library = *new torch::Library(torch::Library::FRAGMENT, space, {}, __FILE__, __LINE__);
  const char* tensor = is_view ? "Tensor(a)" : "Tensor";
  library.def(
      c10::str(name, "(", tensor, " a, Tensor? b, Scalar number, str rule) -> ", tensor).c_str());

  const auto add = [&](DispatchKey key, Tensor (*run)(const Rule&, const Operands&)) {
    const auto kernel = [run](const auto&, c10::DispatchKeySet, Stack& stack) {
      const auto given = torch::jit::last(stack, 4);
      const Operands x = {given[0].toTensor(), given[1].isNone() ? Tensor() : given[1].toTensor(),
                          given[2].toScalar()};
      const Rule& rule = *rules_by_name().at(given[3].toStringView());
      torch::jit::drop(stack, 4);
      stack.emplace_back(run(rule, x));
    };
    library.impl(name, torch::dispatch(key, boxed(kernel)));
  };
  add(DispatchKey::CompositeExplicitAutograd,
      [](const Rule& rule, const Operands& x) { return rule.value(x); });
  add(DispatchKey::Autograd, record_rule);
  add(DispatchKey::FuncTorchBatched, batch_rule);
  if (is_view) {
    add(DispatchKey::ADInplaceOrView, track_view);
    add(DispatchKey::Functionalize, functionalize_view);
  }
  return c10::Dispatcher::singleton().findSchemaOrThrow(c10::str(space, "::", name).c_str(), "");
}

Tensor dispatch_rule(const Rule& rule, const Operands& x) {
  static const c10::OperatorHandle function = define_rule_op("_opforge_rule", /*is_view=*/false);
  static const c10::OperatorHandle view = define_rule_op("_opforge_view_rule", /*is_view=*/true);
  Stack stack = {x.a, x.b.defined() ? IValue(x.b) : IValue(), x.number, rule.name};
  (&rule == &kView ? view : function).callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

}  // namespace

Rule::Rule(const char* name, Function value, Slope by_a, Slope by_b, Reads reads)
    : name(name), value(value), slopes{by_a, by_b}, reads(reads) {
  rules_by_name()[name] = this;
}

Tensor Rule::operator()(const Operands& x) const {
  // The slopes are for dense, real tensors. Any other keeps the derivative of `value`.
  const auto is_plain = [](const Tensor& t) {
    return !t.defined() || (t.layout() == at::kStrided && !t.is_complex() && !t.is_nested());
  };
  const bool applies = (is_followed(x.a) || is_followed(x.b)) && is_plain(x.a) && is_plain(x.b) &&
                       !x.number.isComplex();
  // The body of an op that has formulas runs below autograd.
  const bool is_recorded =
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality) ||
      at::functorch::maybeCurrentDynamicLayer();
  return applies && is_recorded ? dispatch_rule(*this, x) : value(x);
}

Tensor view_differentiated_as(const Tensor& view, const Tensor& proxy, bool is_linear) {
  return dispatch_rule(kView, {view, proxy, is_linear});
}

}  // namespace of
