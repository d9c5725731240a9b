// A pointwise call on the CPU, on CUDA or on meta tensors: from tensors to a kernel.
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

class PointwiseCall {
 public:
  PointwiseCall(const Frame& frame, at::Device device)
      : frame_(frame), op_(frame.op), device_(device), dtype_(promoted_dtype(frame)) {}

  Tensors run() {
    plain_ = frame_.overload.mode == Mode::functional ? plain_layout(frame_) : nullptr;
    if (!plain_) layout_ = broadcast_layout(frame_);
    if (!op_.declared.empty() && !frame_.overload.is_backward) check_declared();
    list_outputs();
    if (frame_.overload.mode == Mode::mutating)
      check_written(frame_);
    else
      for (const int position : frame_.targets()) check_overlap(frame_, position);

    for (Output& output : outputs_) {
      if (output.target.defined()) output.tensor = stand_in(output);
    }
    if (!device_.is_meta() || has_concrete_scalars()) launch();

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
      prepare_target(frame_, target, type, layout_.sizes, layout_.strides);
      outputs_.push_back({type, Tensor(), *frame_.tensor(target)});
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

  Tensor allocate(at::ScalarType type) const {
    if (plain_) return new_tensor(plain_->sizes(), plain_->strides(), type, device_);
    return new_tensor(layout_.sizes, layout_.strides, type, device_);
  }

  // What the kernel writes for a target. On CUDA a faulty element keeps the value that it has here.
  Tensor stand_in(const Output& output) const {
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

  // On meta tensors, the CPU kernel is run on no elements for its checks of scalars.
  void launch() const {
    Arguments arguments(frame_);
    Tensors copies;
    for (const int position : frame_.overload.operands) {
      const Tensor* tensor = frame_.tensor(position);
      const DType dtype = op_.declared_at(position).value_or(dtype_);
      if (frame_[position].isScalar()) {
        set_constant(arguments[position], frame_[position].toScalar(), dtype, /*must_fit=*/true);
      } else if (!tensor || device_.is_meta()) {
        continue;
      } else if (is_host_number(*tensor)) {
        set_constant(arguments[position], tensor->item(), dtype, /*must_fit=*/false);
      } else {
        // A target's stand-in has been converted already.
        for (const Output& output : outputs_) {
          if (tensor->is_same(output.target) && output.type == scalar_type(dtype) && keeps_values())
            tensor = &output.tensor;
        }
        // Written arguments have had the exact test, and overlap nothing.
        const auto clobbers = [&](const Output& output) {
          return op_.written.empty() && output.target.defined() &&
                 might_clobber(output.target, *tensor);
        };
        const bool is_number = is_wide_number(*tensor, dtype);
        const at::ScalarType type = is_number ? at::kFloat : scalar_type(dtype);
        if (tensor->scalar_type() != type || std::ranges::any_of(outputs_, clobbers))
          tensor = &copies.emplace_back(tensor->to(type, /*non_blocking=*/false, /*copy=*/true));
        if (is_number)
          arguments[position].device_constant = tensor->const_data_ptr<float>();
        else
          point_at(arguments[position], *tensor, tensor->const_data_ptr());
      }
    }

    Call call{op_.name, dtype_, arguments.data()};
    c10::SmallVector<Argument, 2> results;
    for (const Output& output : outputs_) {
      Argument& result = results.emplace_back();
      if (!output.tensor.defined() || device_.is_meta()) continue;
      point_at(result, output.tensor, output.tensor.mutable_data_ptr());
      call.count = output.tensor.numel();
    }
    call.results = results.data();
    call.is_in_place = keeps_values();
    call.is_fresh = !call.is_in_place && std::ranges::none_of(outputs_, [&](const Output& output) {
      return output.target.defined() && output.target.is_same(output.tensor);
    });

    const Kernels& kernels =
        frame_.overload.is_backward ? frame_.op.derivative->fused : frame_.op.kernels;
    of::launch(kernels, call, device_);
  }

  const Frame& frame_;
  const Op& op_;
  const at::Device device_;
  const DType dtype_;
  c10::SmallVector<Output, 2> outputs_;
  const Tensor* plain_ = nullptr;
  Layout layout_;
};

}  // namespace

void run_pointwise(const Frame& frame, c10::DispatchKeySet keys) {
  const OnDevice on(frame, keys);
  frame.finish(PointwiseCall(frame, on.device).run());
}

}  // namespace of
