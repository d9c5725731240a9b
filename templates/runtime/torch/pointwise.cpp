// A pointwise call on the CPU, on CUDA or on meta tensors: from tensors to a kernel.
#include <deque>

#include "runtime/torch/arguments.h"
#include "runtime/torch/devices.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

void point_at(Argument& argument, const Tensor& tensor, const void* data) {
  argument.data = const_cast<void*>(data);
  argument.rank = tensor.dim();
  argument.sizes = tensor.sizes().data();
  argument.strides = tensor.strides().data();
}

bool is_symbolic_number(const IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_symbolic_number);
  return value.isSymInt() || value.isSymFloat() || value.isSymBool();
}

// The copies of inputs that a kernel reads. The members of lists may all take one tensor.
using Copies = std::map<std::pair<const c10::TensorImpl*, at::ScalarType>, Tensor>;

class PointwiseCall {
 public:
  // Checks dtypes and shapes, and finds the tensors that the kernel will write.
  PointwiseCall(const Frame& frame, at::Device device)
      : frame_(frame), op_(frame.op), device_(device), dtype_(promoted_dtype(frame)) {
    plain_ = frame_.overload.mode == Mode::functional ? plain_layout(frame_) : nullptr;
    if (!op_.declared.empty() && !frame_.overload.is_backward) check_declared();
    list_outputs();
  }

  // What to launch, which points into this object and `copies`. On meta tensors, the CPU kernel is
  // run on no elements for its checks of scalars, and with symbolic scalars there is nothing to
  // run. `are_apart` says that the targets get the exact test for overlap.
  Call* bind(Copies& copies, bool are_apart) {
    for (Output& output : outputs_) {
      if (output.target.defined()) output.tensor = stand_in(output);
    }
    if (device_.is_meta() && !has_concrete_scalars()) return nullptr;
    arguments_.emplace(frame_);
    for (const int position : frame_.overload.operands) bind_operand(position, copies, are_apart);

    call_ = {op_.name, dtype_, arguments_->data()};
    for (const Output& output : outputs_) {
      Argument& result = results_.emplace_back();
      if (!output.tensor.defined() || device_.is_meta()) continue;
      point_at(result, output.tensor, output.tensor.mutable_data_ptr());
      call_.count = output.tensor.numel();
    }
    call_.results = results_.data();
    call_.is_in_place = keeps_values();
    call_.is_fresh = !call_.is_in_place && std::ranges::none_of(outputs_, [](const Output& output) {
      return output.target.defined() && output.target.is_same(output.tensor);
    });
    return &call_;
  }

  // After the launch, hands the stand-ins' values to their targets, and gives the results.
  Tensors finish() {
    Tensors results;
    for (Output& output : outputs_) {
      const bool has_target = output.target.defined();
      if (has_target && !output.target.is_same(output.tensor) && !device_.is_meta())
        output.target.copy_(output.tensor);
      if (output.tensor.defined())
        results.push_back(std::move(has_target ? output.target : output.tensor));
    }
    if (frame_.overload.mode == Mode::mutating) results.resize(op_.results);
    return results;
  }

 private:
  struct Output {
    at::ScalarType type;
    // What the kernel writes. It is undefined for an unwanted gradient, or an absent argument.
    Tensor tensor;
    // The caller's own. One of another dtype is written by a copy.
    Tensor target;
  };

  void check_declared() const {
    for (const int position : op_.operands) {
      const Tensor* tensor = frame_.tensor(position);
      if (!tensor || !op_.declared[position]) continue;
      const at::ScalarType type = scalar_type(*op_.declared[position]);
      TORCH_CHECK_NOT_IMPLEMENTED(tensor->scalar_type() == type, op_.name, ": not implemented for ",
                                  frame_.overload.names[position], " of ",
                                  dtype_name(tensor->scalar_type()), "; it takes ",
                                  dtype_name(type));
    }
  }

  // The gradients, or else the results and then the written arguments.
  void list_outputs() {
    const auto add_new = [&](int position, bool is_wanted) {
      const at::ScalarType type = type_at(op_, position, dtype_);
      outputs_.push_back({type, is_wanted ? allocate(type) : Tensor()});
    };
    const auto add_target = [&](int position, int target) {
      const at::ScalarType type = type_at(op_, position, dtype_);
      const Tensor& tensor = *frame_.tensor(target);
      if (target < op_.arguments && sets_shape(tensor))
        prepare_target(frame_, target, type, tensor.sym_sizes(), /*strides=*/{});
      else
        prepare_target(frame_, target, type, layout().sizes, layout().strides);
      outputs_.push_back({type, Tensor(), tensor});
    };
    if (frame_.overload.is_backward) {
      for (const bool is_wanted : frame_[frame_.overload.arguments() - 2].toBoolList())
        add_new(op_.derivative->gradients[outputs_.size()].position, is_wanted);
      return;
    }
    const Mode mode = frame_.overload.mode;
    for (int position = op_.arguments; position < op_.arguments + op_.results; ++position) {
      if (mode == Mode::functional || mode == Mode::mutating)
        add_new(position, /*is_wanted=*/true);
      else
        add_target(position, mode == Mode::inplace ? op_.target : position);
    }
    for (const int position : op_.written) {
      if (frame_.tensor(position))
        add_target(position, position);
      else
        add_new(position, /*is_wanted=*/false);
    }
  }

  // Whether every operand has this one's sizes, or none. That saves working out a layout.
  bool sets_shape(const Tensor& operand) const {
    return !device_.is_meta() && std::ranges::all_of(op_.operands, [&](int position) {
      const Tensor* other = frame_.tensor(position);
      return !other || other->dim() == 0 || other->sizes() == operand.sizes();
    });
  }

  const Layout& layout() {
    if (!layout_) layout_ = broadcast_layout(frame_);
    return *layout_;
  }

  Tensor allocate(at::ScalarType type) {
    if (plain_) return new_tensor(plain_->sizes(), plain_->strides(), type, device_);
    return new_tensor(layout().sizes, layout().strides, type, device_);
  }

  // What the kernel writes for a target. On CUDA a faulty element keeps the value that it has here.
  Tensor stand_in(const Output& output) {
    if (output.target.scalar_type() == output.type) return output.target;
    return keeps_values() ? output.target.to(output.type) : allocate(output.type);
  }

  bool keeps_values() const { return device_.is_cuda() && overwrites_input(frame_); }

  bool has_concrete_scalars() const {
    for (int position = 0; position < frame_.overload.arguments(); ++position) {
      if (is_symbolic_number(frame_[position])) return false;
    }
    return true;
  }

  void bind_operand(int position, Copies& copies, bool are_apart) {
    Argument& argument = (*arguments_)[position];
    const Tensor* tensor = frame_.tensor(position);
    const DType dtype = op_.declared_at(position).value_or(dtype_);
    if (frame_[position].isScalar())
      return set_constant(argument, frame_[position].toScalar(), dtype, /*must_fit=*/true);
    if (!tensor || device_.is_meta()) return;
    if (is_host_number(*tensor))
      return set_constant(argument, tensor->item(), dtype, /*must_fit=*/false);
    // A target's stand-in has been converted already.
    for (const Output& output : outputs_) {
      if (tensor->is_same(output.target) && output.type == scalar_type(dtype) && keeps_values())
        tensor = &output.tensor;
    }
    const auto clobbers = [&](const Output& output) {
      return !are_apart && output.target.defined() && might_clobber(output.target, *tensor);
    };
    const bool is_number = is_wide_number(*tensor, dtype);
    const at::ScalarType type = is_number ? at::kFloat : scalar_type(dtype);
    if (tensor->scalar_type() != type || std::ranges::any_of(outputs_, clobbers)) {
      Tensor& copy = copies[{tensor->unsafeGetTensorImpl(), type}];
      if (!copy.defined()) copy = tensor->to(type, /*non_blocking=*/false, /*copy=*/true);
      tensor = &copy;
    }
    if (is_number)
      argument.device_constant = tensor->const_data_ptr<float>();
    else
      point_at(argument, *tensor, tensor->const_data_ptr());
  }

  const Frame& frame_;
  const Op& op_;
  const at::Device device_;
  const DType dtype_;
  c10::SmallVector<Output, 3> outputs_;
  const Tensor* plain_ = nullptr;
  std::optional<Layout> layout_;
  std::optional<Arguments> arguments_;
  c10::SmallVector<Argument, 3> results_;
  Call call_;
};

// The members of a call over lists that have one device and one dtype, and so one kernel.
struct Chain {
  at::Device device;
  Call *first, *last;

  void launch(Call& call, const Kernels& kernels) const {
    const c10::OptionalDeviceGuard guard(device.is_cuda() ? std::optional(device) : std::nullopt);
    of::launch(kernels, call, device);
  }

  // Raises what a launch would raise at once, and writes nothing.
  void check(const Kernels& kernels) const {
    Call trial = *first;
    trial.only_checks = true;
    trial.is_fresh = false;
    launch(trial, kernels);
    if (device.is_cpu()) first->is_fresh = true;  // It cannot fail now.
  }
};

void add_to_chains(std::vector<Chain>& chains, at::Device device, Call& call) {
  const auto chain = std::ranges::find_if(chains, [&](const Chain& each) {
    return each.device == device && each.first->dtype == call.dtype;
  });
  if (chain == chains.end()) return chains.push_back({device, &call, &call});
  chain->first->is_fresh &= call.is_fresh;
  chain->last->next = &call;
  chain->last = &call;
}

}  // namespace

void run_pointwise(const Frame& frame, c10::DispatchKeySet keys) {
  const OnDevice on(frame, keys);
  PointwiseCall pointwise(frame, on.device);
  const bool is_mutating = frame.overload.mode == Mode::mutating;
  if (is_mutating)
    check_written(frame);
  else
    for (const int position : frame.targets()) check_overlap(frame, position);
  Copies copies;
  if (Call* call = pointwise.bind(copies, /*are_apart=*/is_mutating))
    launch(frame.overload.is_backward ? frame.op.derivative->fused : frame.op.kernels, *call,
           on.device);
  frame.finish(pointwise.finish());
}

std::vector<Tensors> run_together(const Frame& lists, const std::vector<Frame>& members) {
  std::deque<PointwiseCall> calls;
  std::vector<Chain> chains;
  Copies copies;
  for (const Frame& member : members) {
    const int index = calls.size();
    try {
      const bool is_meta = member.any_tensor([](const Tensor& t) { return t.is_meta(); });
      const OnDevice on(
          member, c10::DispatchKeySet(is_meta ? c10::DispatchKey::Meta : c10::DispatchKey::CPU));
      if (Call* call = calls.emplace_back(member, on.device).bind(copies, /*are_apart=*/true)) {
        call->member = index;
        add_to_chains(chains, on.device, *call);
      }
    } catch (c10::Error& error) {
      error.add_context(c10::str("at index ", index, " of the lists"));
      throw;
    }
  }
  if (lists.overload.mode != Mode::functional) {
    check_written(lists);
    // One chain's failure must not follow another's writes.
    for (size_t i = 1; i < chains.size(); ++i) chains[i].check(lists.op.kernels);
  }
  for (const Chain& chain : chains) chain.launch(*chain.first, lists.op.kernels);
  std::vector<Tensors> results;
  results.reserve(calls.size());
  for (PointwiseCall& call : calls) results.push_back(call.finish());
  return results;
}

}  // namespace of
