// The dispatcher kernels of the forms over lists, which `autogen: [foreach]` adds.
//
// The tensors at one index of the lists are a *member*, and a call means the op's call on each.
// Only the kernel sees them together. Each member has its own dtype, device and autograd node.
#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/PlumbingHelper.h>

#include "runtime/torch/autograd.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

size_t length_at(const Frame& lists, int position) {
  return lists[position].isList() ? lists[position].toListRef().size() : 0;
}

// The length of the lists. That of an optional tensor may be empty instead, which means None.
size_t common_length(const Frame& lists) {
  const auto& names = lists.overload.names;
  const c10::FunctionSchema& member = lists.overload.member->handle.schema();
  const int longest =
      std::ranges::max(lists.op.operands, {}, [&](int at) { return length_at(lists, at); });
  const size_t length = length_at(lists, longest);
  for (const int position : lists.op.operands) {
    const size_t own = length_at(lists, position);
    if (own == length || !lists[position].isList()) continue;
    const auto& type = member.arguments()[*member.argumentIndexWithName(names[position])].type();
    TORCH_CHECK(own == 0 && type->kind() != c10::TensorType::Kind, lists.op.name,
                ": the lists must have one length, but that of ", names[longest], " is ", length,
                " and that of ", names[position], " is ", own);
  }
  return length;
}

// A call for each member, on a stack of its own.
class Members {
 public:
  explicit Members(const Frame& lists) {
    Stack scalars = lists.given();
    for (IValue& value : scalars) {
      if (value.isTensorList()) value = IValue();
    }
    stacks_.assign(common_length(lists), scalars);
    frames.reserve(stacks_.size());
    for (Stack& stack : stacks_) frames.emplace_back(*lists.overload.member, stack);
    for (const int position : lists.op.operands) {
      for (size_t index = 0; index < length_at(lists, position); ++index) {
        const IValue& item = lists[position].toListRef()[index];
        TORCH_CHECK(item.toTensor().defined(), lists.op.name, ": ", lists.overload.names[position],
                    "[", index, "] must be a tensor, not None");
        frames[index][position] = item;
      }
    }
  }

  // The results as `Frame::finish` takes them, given `result(index, i)`.
  template <class Result>
  Tensors gathered(const Frame& lists, Result result) const {
    Tensors results;
    for (size_t i = 0; i < lists.overload.handle.schema().returns().size(); ++i) {
      for (size_t index = 0; index < frames.size(); ++index) results.push_back(result(index, i));
    }
    return results;
  }

  std::vector<Frame> frames;

 private:
  std::vector<Stack> stacks_;
};

void run_lists(const Frame& lists, c10::DispatchKeySet) {
  const Members members(lists);
  const std::vector<Tensors> results = run_together(lists, members.frames);
  lists.finish(members.gathered(lists, [&](size_t index, int i) { return results[index][i]; }));
}

// The kernel for any other backend, and for a call with no tensors.
void run_empty_lists(const Frame& lists, c10::DispatchKeySet keys) {
  TORCH_CHECK_NOT_IMPLEMENTED(common_length(lists) == 0, lists.op.name, ": not implemented for ",
                              keys.highestPriorityTypeId(),
                              " tensors; it takes dense ones, on the CPU or on CUDA");
  lists.finish({});
}

// Calls the op for each member, from the top of the dispatcher.
void call_each(const Frame& lists, c10::DispatchKeySet) {
  const Members members(lists);
  for (const Frame& member : members.frames) member.dispatch();
  lists.finish(members.gathered(
      lists, [&](size_t index, int i) { return members.frames[index].result(i); }));
}

// Carries out an in-place call as the functional form, on the arguments in `stack`, and copies.
void write_through_lists(const Frame& lists, const Members& members, Stack stack) {
  check_written(lists);
  const int target = lists.op.target;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  lists.overload.functional->handle.callBoxed(stack);
  each_tensor(stack[0], [&](const Tensor& result, int index) {
    prepare_target(members.frames[index], target, result.scalar_type(), result.sym_sizes(), {});
  });
  each_tensor(stack[0], [&](const Tensor& result, int index) {
    members.frames[index].tensor(target)->copy_(result);
  });
  lists.finish({});
}

void functionalize_inplace(const Frame& lists, c10::DispatchKeySet keys) {
  if (!lists.any_tensor(
          [](const Tensor& t) { return at::functionalization::impl::isFunctionalTensor(t); }))
    return functionalize(lists, keys);
  const at::AutoDispatchBelowADInplaceOrView guard;
  write_through_lists(lists, Members(lists), lists.declared());
}

void record_inplace(const Frame& lists, const Members& members) {
  const int target = lists.op.target;
  for (const Frame& member : members.frames)
    torch::autograd::check_inplace(*member.tensor(target), member.any_tensor(needs_grad));
  Stack stack = lists.declared();
  for (const int position : lists.op.operands) {
    size_t index = 0;
    // The nodes may save what is about to be overwritten.
    replace_tensors(stack[position], [&](const Tensor& input) {
      return input.is_same(*members.frames[index++].tensor(target)) ? input.clone() : input;
    });
  }
  write_through_lists(lists, members, std::move(stack));
}

void record_lists(const Frame& lists, c10::DispatchKeySet keys) {
  const auto pass_on = [&] {
    const at::AutoDispatchBelowAutograd guard;
    lists.redispatch(keys & c10::after_autograd_keyset);
  };
  if (!lists.any_tensor([](const Tensor& t) { return needs_grad(t) || has_tangent(t); }))
    return pass_on();

  const Members members(lists);
  if (lists.overload.mode == Mode::inplace) return record_inplace(lists, members);
  for (const Frame& member : members.frames) refuse_recorded_writes(member);
  pass_on();
  for (size_t index = 0; index < members.frames.size(); ++index) {
    Tensors results;
    for (int i = 0; i < lists.op.results; ++i)
      results.push_back(lists.returned(i).toListRef()[index].toTensor());
    const Frame& member = members.frames[index];
    record_results<PointwiseNode>(member, [&] { member.finish(std::move(results)); });
  }
}

void batch_lists(const Frame& lists, c10::DispatchKeySet keys) {
  const int64_t level = vmap_level(lists);
  if (!lists.any_tensor(
          [&](const Tensor& t) { return at::functorch::isBatchedAtLevel(t, level); })) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
    return lists.dispatch();
  }
  check_batched_writes(lists, level);
  // The members write to copies, so that the failure of a later one loses nothing.
  const Tensors targets = lists.target_tensors();
  for (const int position : lists.targets())
    replace_tensors(lists[position], [](const Tensor& target) { return target.clone(); });
  const Tensors copies = lists.target_tensors();
  call_each(lists, keys);
  for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(copies[i]);
}

}  // namespace

Handlers foreach_handlers(const Overload& overload) {
  using enum c10::DispatchKey;
  Handlers handlers = {{CPU, run_lists},         {CUDA, run_lists},
                       {Meta, run_lists},        {CompositeExplicitAutograd, run_empty_lists},
                       {Autograd, record_lists}, {FuncTorchBatched, batch_lists}};
  if (overload.mode == Mode::inplace) handlers[Functionalize] = functionalize_inplace;
  // Each member has a widest dtype of its own.
  if (overload.mode == Mode::functional && overload.op.autocast == Autocast::promote)
    handlers[AutocastCPU] = handlers[AutocastCUDA] = call_each;
  return handlers;
}

}  // namespace of
