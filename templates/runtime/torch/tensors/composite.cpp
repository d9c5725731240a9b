// The dispatcher kernels of a composite op.
//
// Note [How a composite is registered]
// The body is always the CompositeImplicitAutograd kernel, which is what tells fake tensors
// and torch.compile to trace through it. If nothing else is registered, autograd does too.
// An op with formulas also has it as the CompositeExplicitAutograd kernel; the dispatcher
// then prefers the op's own Autograd kernel, provided that the explicit one came first.
// One with written arguments needs nothing more: the calls inside do all that a write entails.
#include <ATen/DTensorState.h>
#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>

#include "runtime/torch/autograd.h"
#include "runtime/torch/targets.h"
#include "runtime/torch/tensors/groups.h"
#include "runtime/torch/tensors/rules.h"
#include "runtime/torch/tensors/values.h"

namespace of {
namespace {

// Replaces the arguments with what the schema returns.
void finish_composite(const Frame& frame, Results results) {
  const Op& op = frame.op;
  Stack returned;
  for (const c10::Argument& declared : frame.overload.handle.schema().returns()) {
    const int place = returned.size();
    const int i = op.returns.empty() ? place : op.returns[place] - op.arguments;
    const auto other = std::ranges::find(results.others, i, &std::pair<int, IValue>::first);
    if (i < 0)
      returned.push_back(frame[op.returns[place]]);
    else if (other != results.others.end())
      returned.push_back(std::move(other->second));
    else if (declared.type()->kind() == c10::ListType::Kind)
      returned.emplace_back(std::move(results.groups[i]));
    else
      returned.push_back(results.groups[i].empty() ? IValue() : std::move(results.groups[i][0]));
  }
  frame.finish_with(std::move(returned));
}

void run_composite(const Frame& frame, c10::DispatchKeySet) {
  const Op& op = frame.op;
  // Formulas are written for the dtypes of the arguments, so the body must keep to those.
  const bool has_formulas = op.derivative && op.grad_order > 0;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(has_formulas ? c10::autocast_dispatch_keyset
                                                                    : c10::DispatchKeySet());
  // What a body makes from sizes alone is the same on every machine.
  const at::DTensorAllowImplicitReplication replicating;
  Results given = op.composite(Values(op.name, op.arguments ? &frame[0] : nullptr));
  Groups& results = given.groups;
  Memories taken;
  for (const int position : op.operands) add_memories(taken, frame[position]);
  unshare(op, taken, results);
  for (int i = 0; op.derivative && i < op.results; ++i) {
    if (!base_of(op, i)) continue;
    // Each view is about to get a history of its own, so no two may be one object.
    for (Tensor& view : results[i]) {
      if (view.use_count() > 1) view = view.alias();
    }
  }
  finish_composite(frame, std::move(given));
}

void write_composite(const Frame& frame, c10::DispatchKeySet) {
  const bool has_data = !frame.any_tensor([](const Tensor& tensor) {
    return tensor.is_meta() || tensor.key_set().has(c10::DispatchKey::Python);
  });
  for (const int position : has_data ? frame.targets() : c10::SmallVector<int, 2>()) {
    check_overlap(frame, position);
    frame.any_tensor([&](const Tensor& input) {
      return at::assert_no_partial_overlap(*frame.tensor(position), input), false;
    });
  }
  write_through_functional(frame, frame.declared());
}

bool has_several_views(const Overload& overload) {
  return !overload.op.bases.empty() &&
         (overload.op.results > 1 ||
          overload.handle.schema().returns()[0].type()->kind() == c10::ListType::Kind);
}

void track_views(const Frame& frame, c10::DispatchKeySet keys) {
  using torch::autograd::CreationMeta;
  const Stack arguments = frame.declared();
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    frame.redispatch(keys & c10::after_ADInplaceOrView_keyset);
  }
  const CreationMeta creation = c10::InferenceMode::is_enabled() ? CreationMeta::INFERENCE_MODE
                                : !at::GradMode::is_enabled()    ? CreationMeta::NO_GRAD_MODE
                                : has_several_views(frame.overload)
                                    ? CreationMeta::MULTI_OUTPUT_NODE
                                    : CreationMeta::DEFAULT;
  for (int i = 0; i < frame.op.results; ++i) {
    if (!base_of(frame.op, i)) continue;
    const Tensor& base = arguments[*base_of(frame.op, i)].toTensor();
    const void* memory = memory_of(base);
    const bool is_differentiable = !is_constant_result(frame.op, i);
    replace_tensors(frame.returned(i), [&](const Tensor& result) {
      // Like reshape, a body may copy where it cannot make a view.
      if (memory_of(result) != memory) return result;
      return torch::autograd::as_view(base, result, is_differentiable, is_differentiable, nullptr,
                                      nullptr,
                                      is_differentiable ? creation : CreationMeta::DEFAULT);
    });
  }
}

// Joins each view that the body makes of the arguments with the result of the op itself, which has
// the right history but is a copy. `join(view, result, index)` gives the tensor to return.
template <class Join>
void restore_views(const Frame& frame, const Groups& views, Join join) {
  for (size_t i = 0; i < views.size(); ++i) {
    if (!base_of(frame.op, i)) continue;
    size_t item = 0;
    replace_tensors(frame.returned(i),
                    [&](const Tensor& result) { return join(views[i][item++], result, i); });
  }
}

// The body's results, if the op has views.
Groups views_of(const Frame& frame, c10::DispatchKeySet keys) {
  Groups views;
  if (frame.op.bases.empty()) return views;
  Stack stack = frame.declared();
  run_composite(Frame(frame.overload, stack), keys);
  for (const IValue& result : stack) views.push_back(tensors_in(result));
  return views;
}

// Whether a result's tangent is the op of the arguments' tangents.
bool has_linear_tangent(const Op& op, int result) {
  return std::ranges::none_of(op.derivative->forward, [&](const Derivative::Formula& formula) {
    return std::ranges::count(formula.targets, op.arguments + result) > 0;
  });
}

void call_for_each_sample(const Frame& frame, int64_t level, int64_t count) {
  namespace functorch = at::functorch;
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  std::vector<Stack> calls(count, frame.declared());
  for (const int position : frame.op.operands) {
    Groups samples;
    for (const Tensor& batched : tensors_in(frame[position])) {
      const auto [tensor, axis] = functorch::unwrapTensorAtLevel(batched, level);
      samples.push_back(axis ? tensor.unbind(*axis) : Group(calls.size(), tensor));
    }
    for (size_t sample = 0; sample < calls.size(); ++sample) {
      size_t item = 0;
      replace_tensors(calls[sample][position],
                      [&](const Tensor&) { return samples[item++][sample]; });
    }
  }
  for (Stack& call : calls) frame.overload.handle.callBoxed(call);

  Stack results = calls[0];
  for (int i = 0; i < frame.op.results; ++i) {
    size_t item = 0;
    replace_tensors(results[i], [&](const Tensor&) {
      Group samples;
      for (const Stack& call : calls)
        samples.push_back((call[i].isList() ? call[i].toListRef()[item] : call[i]).toTensor());
      ++item;
      return functorch::makeBatched(at::stack(samples), std::optional<int64_t>(0), level);
    });
  }
  frame.finish_with(std::move(results));
}

// Running the body on batched tensors would hide the op, and so its formulas, from a
// differentiation around the vmap. Where there is one, the op is called for each sample.
void batch_composite(const Frame& frame, c10::DispatchKeySet keys) {
  namespace functorch = at::functorch;
  const auto layer = functorch::maybeCurrentDynamicLayer();
  if (!layer || !any_differentiable(frame, is_followed)) return run_composite(frame, keys);
  const int64_t level = layer->layerId();
  if (!frame.any_tensor([&](const Tensor& t) { return functorch::isBatchedAtLevel(t, level); })) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
    return frame.dispatch();
  }
  if (layer->batchSize() == 0) return run_composite(frame, keys);

  const Groups views = views_of(frame, keys);
  call_for_each_sample(frame, level, layer->batchSize().guard_int(__FILE__, __LINE__));
  restore_views(frame, views, [&](const Tensor& view, const Tensor& result, int index) {
    if (!is_followed(result)) return view.detach();
    return view_differentiated_as(view, result, has_linear_tangent(frame.op, index));
  });
}

// torch.compile has recorded the op's node by now, and does best with the calls inside.
// Under torch.func.functionalize autograd is still to come, and must see the op itself.
void functionalize_composite(const Frame& frame, c10::DispatchKeySet keys) {
  namespace functional = at::functionalization::impl;
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer || layer->key() != at::functorch::TransformType::Functionalize ||
      !any_differentiable(frame, is_followed))
    return run_composite(frame, keys);
  const Groups views = views_of(frame, keys);
  bool wraps = false;
  for (const int position : frame.op.operands) {
    replace_tensors(frame[position], [&](const Tensor& tensor) {
      if (!functional::isFunctionalTensor(tensor)) return tensor;
      wraps = true;
      functional::sync(tensor);
      return functional::from_functional_tensor(tensor);
    });
  }
  {
    const at::AutoDispatchSkipFunctionalize guard;
    frame.dispatch();
  }
  for (int i = 0; wraps && i < frame.op.results; ++i) {
    replace_tensors(frame.returned(i),
                    [](const Tensor& tensor) { return functional::to_functional_tensor(tensor); });
  }
  restore_views(frame, views, [](const Tensor& view, const Tensor& result, int) {
    if (!functional::isFunctionalTensor(view)) return result;
    replace_functional_value(view, result);
    return view;
  });
}

}  // namespace

// See Note [How a composite is registered].
Handlers composite_handlers(const Overload& overload) {
  using c10::DispatchKey;
  if (overload.mode == Mode::inplace || overload.mode == Mode::out) {
    return {{DispatchKey::CompositeImplicitAutograd, write_composite},
            {DispatchKey::CompositeExplicitAutograd, write_composite},
            {DispatchKey::Autograd, run_tensor_autograd},
            {DispatchKey::FuncTorchBatched, write_batched}};
  }
  Handlers handlers = {{DispatchKey::CompositeImplicitAutograd, run_composite},
                       {DispatchKey::Functionalize, run_composite},
                       {DispatchKey::FuncTorchBatched, run_composite},
                       {DispatchKey::Batched, run_composite}};
  if (!overload.op.derivative) return handlers;
  handlers[DispatchKey::CompositeExplicitAutograd] = run_composite;
  handlers[DispatchKey::Autograd] = run_tensor_autograd;
  if (!overload.op.bases.empty()) handlers[DispatchKey::ADInplaceOrView] = track_views;
  handlers[DispatchKey::FuncTorchBatched] = batch_composite;
  handlers[DispatchKey::Functionalize] = functionalize_composite;
  return handlers;
}

}  // namespace of
