#include "runtime/torch/targets.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>
#include <torch/csrc/autograd/variable.h>

#include <set>

#include "runtime/torch/arguments.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/overlap.h"

namespace of {
namespace {

// The bytes from a tensor's first element to just past its last.
std::pair<const char*, const char*> extent(const Tensor& tensor) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  const auto* first = static_cast<const char*>(tensor.const_data_ptr());
  return {first, first + (last + 1) * tensor.element_size()};
}

// torch.ops, unlike torch's own functions, leaves warnings on stderr, where Python's
// filters cannot reach them. While this lives, they go to Python instead.
class PythonWarnings final : public c10::WarningHandler {
 public:
  // Returns whether the filters make the warning an error.
  static inline bool (*warn)(const char* message) = nullptr;

  void process(const c10::Warning& warning) override {
    TORCH_CHECK(!warn(warning.msg().c_str()), warning.msg());
  }

 private:
  const c10::WarningUtils::WarningHandlerGuard guard_{
      warn ? this : c10::WarningUtils::get_warning_handler()};
};

// The tensors of a call that writes, with the members of its lists. The targets come first.
class Uses {
 public:
  explicit Uses(const Frame& frame) : frame_(frame) {
    const auto targets = frame.targets();
    for (const int position : targets) add(position);
    written = tensors.size();
    for (const int position : frame.op.operands) {
      if (!std::ranges::count(targets, position)) add(position);
    }
  }

  std::string name(size_t use) const {
    const auto [position, item] = places[use];
    const char* name = frame_.overload.names[position];
    return frame_[position].isList() ? c10::str(name, "[", item, "]") : name;
  }

  // Whether the write could change what the other use reads or writes.
  bool collide(size_t target, size_t other) const {
    // A pointwise body reads an element before it writes that one.
    const bool is_harmless = frame_.op.body == Body::pointwise && other >= written &&
                             places[target].second == places[other].second &&
                             coincide(*tensors[target], *tensors[other]);
    return !is_harmless && share_memory(*tensors[target], *tensors[other]);
  }

  c10::SmallVector<const Tensor*, 12> tensors;
  // The position of each, and its index in a list.
  c10::SmallVector<std::pair<int, int>, 12> places;
  size_t written;

 private:
  void add(int position) {
    each_tensor(frame_[position], [&](const Tensor& tensor, int item) {
      tensors.push_back(&tensor);
      places.emplace_back(position, item);
    });
  }

  const Frame& frame_;
};

}  // namespace

extern "C" OF_EXPORT void opforge_set_warn(bool (*warn)(const char*)) {
  PythonWarnings::warn = warn;
}

void prepare_target(const Frame& frame, int position, at::ScalarType type,
                    c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides) {
  const Tensor& target = frame[position].toTensor();
  TORCH_CHECK(at::canCast(type, target.scalar_type()), frame.op.name, ": result type ", type,
              " can't be cast to the desired output type ", target.scalar_type());
  if (std::ranges::equal(target.sym_sizes(), sizes, is_same)) return;
  const bool is_read = std::ranges::any_of(frame.op.operands, [&](int operand) {
    return frame.tensor(operand) && frame.tensor(operand)->is_same(target);
  });
  TORCH_CHECK(!is_read, frame.op.name, ": output with shape ", target.sym_sizes(),
              " doesn't match the ", frame.op.body == Body::pointwise ? "broadcast" : "result's",
              " shape ", sizes);
  PythonWarnings warnings;
  at::native::resize_output_symint(target, sizes);
  if (!strides.empty()) target.as_strided__symint(sizes, strides);
}

void check_overlap(const Frame& frame, int position) {
  const Tensor& target = frame[position].toTensor();
  at::assert_no_internal_overlap(target);
  if (target.is_meta()) return;
  for (const int other : frame.targets()) {
    if (other != position) at::assert_no_overlap(target, frame[other].toTensor());
  }
  if (frame.op.body == Body::kernel && frame.overload.mode == Mode::out) return;
  for (const int operand : frame.op.operands) {
    if (const Tensor* input = frame.tensor(operand)) at::assert_no_partial_overlap(target, *input);
  }
}

void check_written(const Frame& frame) {
  for (const int position : frame.op.written) {
    const c10::TypePtr& type = frame.overload.handle.schema().arguments()[position].type();
    TORCH_CHECK(frame.tensor(position) || type->kind() != c10::TensorType::Kind, frame.op.name,
                ": ", frame.overload.names[position], " must be a tensor, not None");
  }
  const Uses uses(frame);
  for (size_t target = 0; target < uses.written; ++target) {
    TORCH_CHECK(!repeats_elements(*uses.tensors[target]), frame.op.name, ": ", uses.name(target),
                " is written, but its elements overlap in memory, as those of an expanded tensor "
                "do; clone it first");
  }
  each_near_pair(uses.tensors, uses.written, [&](size_t target, size_t other) {
    TORCH_CHECK(!uses.collide(target, other), frame.op.name, ": ", uses.name(target),
                " is written, and overlaps ", uses.name(other),
                " in memory; clone one of them first");
  });
}

void unshare_inputs(const Frame& frame) {
  std::map<int, std::set<int>> shared;
  const Uses uses(frame);
  each_near_pair(uses.tensors, uses.written, [&](size_t target, size_t other) {
    // A meta tensor's copy costs nothing, where the test might cost a guard.
    if (other >= uses.written && (uses.tensors[other]->is_meta() || uses.collide(target, other)))
      shared[uses.places[other].first].insert(uses.places[other].second);
  });
  for (const auto& entry : shared) {
    int item = 0;
    replace_tensors(frame[entry.first], [&](const Tensor& input) {
      return entry.second.contains(item++) ? input.clone() : input;
    });
  }
}

bool might_overlap(const Tensor& a, const Tensor& b) {
  const auto [a_begin, a_end] = extent(a);
  const auto [b_begin, b_end] = extent(b);
  return a_begin < b_end && b_begin < a_end;
}

bool might_clobber(const Tensor& target, const Tensor& input) {
  const bool is_identical = target.const_data_ptr() == input.const_data_ptr() &&
                            target.itemsize() == input.itemsize() &&
                            target.sizes() == input.sizes() && target.strides() == input.strides();
  return !is_identical && might_overlap(target, input);
}

void bump_versions(const Frame& frame, c10::DispatchKeySet keys) {
  const Tensors targets = frame.target_tensors();
  for (const Tensor& target : targets) {
    // Refused here, since bumping the version would refuse only after the write.
    TORCH_CHECK(!target.is_inference() || c10::InferenceMode::is_enabled(), frame.op.name,
                ": Inplace update to inference tensor outside InferenceMode is not allowed");
    // torch's own handling of such a view needs an op that returns just what it writes.
    TORCH_CHECK(frame.op.written.empty() || !target.is_neg(), frame.op.name,
                ": cannot write to a negated view; call resolve_neg() on it first");
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    frame.redispatch(keys & c10::after_ADInplaceOrView_keyset);
  }
  for (const Tensor& target : targets) torch::autograd::impl::bump_version(target);
}

void write_through_functional(const Frame& frame, Stack arguments) {
  // A kernel's in-place and out= forms are not autocast, whichever way they are carried out.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      frame.op.body == Body::composite ? c10::DispatchKeySet() : c10::autocast_dispatch_keyset);
  frame.overload.functional->handle.callBoxed(arguments);
  int index = 0;
  for (const int position : frame.targets()) {
    const Tensor& result = arguments[index++].toTensor();
    prepare_target(frame, position, result.scalar_type(), result.sym_sizes(), /*strides=*/{});
    frame[position].toTensor().copy_(result);
  }
  frame.finish(frame.target_tensors());
}

void write_batched(const Frame& frame, c10::DispatchKeySet) {
  Stack arguments = frame.declared();
  // Autograd runs below vmap, and may save the tensor that is about to be overwritten.
  if (frame.overload.mode == Mode::inplace)
    arguments[frame.op.target] = frame.tensor(frame.op.target)->clone();
  write_through_functional(frame, std::move(arguments));
}

void functionalize(const Frame& frame, c10::DispatchKeySet keys) {
  if (frame.any_tensor(
          [](const Tensor& t) { return at::functionalization::impl::isFunctionalTensor(t); })) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    if (frame.overload.mode == Mode::mutating) return functionalize_mutating(frame);
    return write_through_functional(frame, frame.declared());
  }
  const at::AutoDispatchSkipFunctionalize guard;
  frame.dispatch();
}

}  // namespace of
