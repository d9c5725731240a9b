// A registered schema, and a boxed call to it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "runtime/torch/op.h"

namespace of {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using Tensors = c10::SmallVector<Tensor, 2>;

inline bool is_present(const IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

struct Overload {
  const Op& op;
  Mode mode;
  c10::OperatorHandle handle;
  // Whether this is the private op behind a derivative. It takes the arguments that
  // Note [The arguments of a derivative] lists, then the dtype, and returns a list.
  bool is_backward;
  // The positions of the arguments that hold tensors.
  std::vector<int> operands;
  // The arguments' names, in the declared order.
  std::vector<const char*> names;
  // The position and the stated length of each list that has one, as `int[2]` has.
  std::vector<std::pair<int, int>> sized_lists;
  // The positions of the ScalarType arguments, which kernels get by name.
  std::vector<int> dtype_arguments;
  const Overload* functional = nullptr;
  const Overload* backward = nullptr;
  // For a form over lists, the form that each member follows. See foreach.cpp.
  const Overload* member = nullptr;
  // The private op that gives the residuals, and for that op, the form that it stands in for.
  const Overload* saving = nullptr;
  const Overload* primal = nullptr;
  // The private op that takes a batch of its calls, which for that op is itself.
  const Overload* batched = nullptr;
  // The position of each tensor that it returns, unless those are just the op's results.
  std::optional<std::vector<int>> returns;
  // For a mutating form. See Note [Writes in traced programs].
  std::optional<c10::OperatorHandle> copier;
  // The private ops that hold its hand-written kernels. As theirs, a kernel gets its arguments
  // unboxed and its signature checked. Two devices' kernels in one op would need one C++ signature.
  std::map<c10::DispatchKey, c10::OperatorHandle> handwritten;

  int arguments() const { return names.size(); }
};

// Calls `visit(tensor, item)` for a tensor, or for each one of a list. A None is not counted.
template <class Visit>
void each_tensor(const IValue& value, Visit visit);

// A call's arguments on the stack, by their positions in the op's declaration.
class Frame {
 public:
  Frame(const Overload& overload, Stack& stack)
      : overload(overload),
        op(overload.op),
        stack_(stack),
        base_(stack.size() - overload.handle.schema().arguments().size()) {}

  IValue& operator[](int position) const {
    if (overload.mode == Mode::inplace && position <= op.target) {
      position = position == op.target ? 0 : position + 1;
    }
    return stack_[base_ + position];
  }

  // The tensor at a position, or null if it is None or a number.
  const Tensor* tensor(int position) const {
    const IValue& value = (*this)[position];
    return is_present(value) ? &value.toTensor() : nullptr;
  }

  // The positions of the tensors, and the lists of them, that the call overwrites.
  c10::SmallVector<int, 2> targets() const {
    if (overload.mode == Mode::inplace) return {op.target};
    c10::SmallVector<int, 2> positions;
    for (int i = 0; overload.mode == Mode::out && i < op.results; ++i)
      positions.push_back(op.arguments + i);
    for (const int position : op.written) {
      if (tensor(position) || (*this)[position].isList()) positions.push_back(position);
    }
    return positions;
  }

  Tensors target_tensors() const {
    Tensors tensors;
    for (const int position : targets())
      each_tensor((*this)[position], [&](const Tensor& target, int) { tensors.push_back(target); });
    return tensors;
  }

  // Whether the tensor at a position, or one in the list there, satisfies a predicate.
  template <class Predicate>
  bool any_at(int position, Predicate predicate) const {
    if (const Tensor* single = tensor(position)) return predicate(*single);
    return (*this)[position].isList() &&
           std::ranges::any_of((*this)[position].toListRef(), [&](const IValue& item) {
             return is_present(item) && predicate(item.toTensor());
           });
  }

  // Whether some operand or target satisfies a predicate.
  template <class Predicate>
  bool any_tensor(Predicate predicate) const {
    const auto holds = [&](int position) { return any_at(position, predicate); };
    return std::ranges::any_of(overload.operands, holds) || std::ranges::any_of(targets(), holds);
  }

  // The op's own arguments, as the functional form takes them.
  Stack declared() const {
    Stack arguments;
    for (int position = 0; position < op.arguments; ++position)
      arguments.push_back((*this)[position]);
    return arguments;
  }

  // The arguments as this overload takes them.
  Stack given() const { return Stack(stack_.begin() + base_, stack_.end()); }

  // The stack without the arguments, for the results to be pushed on.
  Stack& cleared() const {
    stack_.erase(stack_.begin() + base_, stack_.end());
    return stack_;
  }

  // Replaces the arguments with the results. Those of a form over lists come list by list.
  void finish(Tensors results) const {
    if (overload.returns) {
      Tensors returned;
      for (const int at : *overload.returns)
        returned.push_back(at < op.arguments ? *tensor(at) : results[at - op.arguments]);
      results = std::move(returned);
    }
    Stack& stack = cleared();
    if (overload.is_backward || overload.member) {
      const size_t lists = overload.handle.schema().returns().size();
      for (size_t i = 0; i < lists; ++i) {
        const size_t length = results.size() / lists;
        stack.emplace_back(at::TensorList(results).slice(i * length, length).vec());
      }
    } else {
      for (Tensor& result : results) stack.emplace_back(std::move(result));
    }
  }

  // The same, for results that may be lists.
  void finish_with(Stack results) const {
    Stack& stack = cleared();
    for (IValue& result : results) stack.push_back(std::move(result));
  }

  // Passes the call on to the kernel for the given keys, which leaves its results.
  void redispatch(c10::DispatchKeySet keys) const {
    overload.handle.redispatchBoxed(keys, &stack_);
  }

  // Starts the call again from the top of the dispatcher.
  void dispatch() const { overload.handle.callBoxed(&stack_); }

  // A result, once the call has been passed on.
  Tensor& result(int index) const { return returned(index).toTensor(); }
  IValue& returned(int index) const { return returned_from(op.arguments + index); }
  // The same by position, which may be that of a written argument.
  IValue& returned_from(int position) const {
    const auto& places = overload.returns;
    return stack_[base_ + (places ? std::ranges::find(*places, position) - places->begin()
                                  : position - op.arguments)];
  }

  const Overload& overload;
  const Op& op;

 private:
  Stack& stack_;
  const size_t base_;
};

template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor(), 0);
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    int item = 0;
    for (const IValue& member : value.toListRef()) {
      if (is_present(member) || value.isTensorList()) visit(member.toTensor(), item++);
    }
  }
}

// Replaces a tensor, or each one of a list. The caller's own list is left as it is.
template <class Function>
void replace_tensors(IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> replaced;
    for (const IValue& item : value.toListRef()) replaced.push_back(function(item.toTensor()));
    value = std::move(replaced);
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> replaced;
    for (const IValue& item : value.toListRef())
      replaced.push_back(is_present(item) ? std::optional<Tensor>(function(item.toTensor()))
                                          : std::nullopt);
    value = std::move(replaced);
  }
}

using Handler = void (*)(const Frame&, c10::DispatchKeySet);
// Highest key first: see Note [How a composite is registered].
using Handlers = std::map<c10::DispatchKey, Handler, std::greater<>>;

// The kernels that every op shares, one for each dispatch key.
void run_pointwise(const Frame& frame, c10::DispatchKeySet keys);
void run_autograd(const Frame& frame, c10::DispatchKeySet keys);
void bump_versions(const Frame& frame, c10::DispatchKeySet keys);
void functionalize(const Frame& frame, c10::DispatchKeySet keys);
void run_batched(const Frame& frame, c10::DispatchKeySet keys);
void run_autocast(const Frame& frame, c10::DispatchKeySet keys);

// As in ATen, one item stands for all of a list with a stated length: `[3]` becomes `[3, 3]`.
void repeat_lone_items(const Frame& frame);

void watch_subclasses(const Overload& overload);

// Every overload of the library.
const std::vector<const Overload*>& defined_overloads();

// No exception may cross into ctypes. This returns the function's text, or the error's.
const char* error_of(const std::function<std::string()>& function);

// The level of the vmap that has brought a call to its batching kernel.
int64_t vmap_level(const Frame& frame);

// Refuses written arguments that are not batched at that level, or whose members overlap.
void check_batched_writes(const Frame& frame, int64_t level);

// From shaped/.
void run_kernel(const Frame& frame, c10::DispatchKeySet keys);
void run_kernel_batched(const Frame& frame, c10::DispatchKeySet keys);
void define_with_lengths(const Overload& functional);
void define_cuts(const Overload& functional);
// Runs the forward for a derived backward that has been called without its residuals.
void supply_residuals(const Frame& frame, c10::DispatchKeySet keys);

// From writes.cpp. `run` is the form's kernel for every device.
void define_writers(Overload& overload, Handler run);
void functionalize_mutating(const Frame& frame);

// From pointwise.cpp. Runs the members of a call over lists, and gives the results of each.
std::vector<Tensors> run_together(const Frame& lists, const std::vector<Frame>& members);

// From foreach.cpp.
Handlers foreach_handlers(const Overload& overload);

// From keyed.cpp. The second lets vmap see a composite's draws even if no argument is batched.
void define_unkeyed(const Overload& keyed, const char* schema);
void batch_seeded_composite(const Frame& frame, c10::DispatchKeySet keys);

// From handwritten.cpp.
void run_handwritten(const Frame& frame, c10::DispatchKeySet keys);
// How many of this thread's calls have failed within a hand-written kernel.
extern thread_local int64_t handwritten_failures;

// From tensors/.
void run_tensor_autograd(const Frame& frame, c10::DispatchKeySet keys);
Handlers composite_handlers(const Overload& overload);
// Whether torch.export is tracing this call.
bool is_exporting();

// Carries out an in-place or out= call as the functional form and a copy.
void write_through_functional(const Frame& frame, Stack arguments);
// The same under vmap.
void write_batched(const Frame& frame, c10::DispatchKeySet keys);

}  // namespace of
