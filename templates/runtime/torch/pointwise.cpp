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
      : frame_(frame),
        device_(device),
        dtype_(promoted_dtype(frame)),
        type_(result_type(frame.op, dtype_)),
        targets_(frame.target_tensors()) {}

  Tensors run() {
    plain_ = targets_.empty() ? plain_layout(frame_) : nullptr;
    if (!plain_) layout_ = broadcast_layout(frame_);
    for (const int position : frame_.targets()) {
      prepare_target(frame_, position, type_, layout_.sizes, layout_.strides);
    }
    for (const int position : frame_.targets()) check_overlap(frame_, position);

    // An unwanted gradient stays undefined. A target of another dtype is written by a copy.
    Tensors results;
    if (frame_.overload.is_backward) {
      for (const bool is_wanted : frame_[frame_.overload.arguments() - 2].toBoolList()) {
        results.push_back(is_wanted ? allocate() : Tensor());
      }
    } else {
      for (int i = 0; i < frame_.op.results; ++i) {
        results.push_back(targets_.empty() ? allocate() : stand_in(targets_[i]));
      }
    }
    if (!device_.is_meta() || has_concrete_scalars()) launch(results);

    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!targets_[i].is_same(results[i]) && !device_.is_meta()) targets_[i].copy_(results[i]);
    }
    results.erase(std::remove_if(results.begin(), results.end(),
                                 [](const Tensor& t) { return !t.defined(); }),
                  results.end());
    return targets_.empty() ? std::move(results) : std::move(targets_);
  }

 private:
  Tensor allocate() const {
    if (plain_) return new_tensor(plain_->sizes(), plain_->strides(), type_, device_);
    return new_tensor(layout_.sizes, layout_.strides, type_, device_);
  }

  // What the kernel writes for a target. On CUDA a faulty element keeps the value that it has here.
  Tensor stand_in(const Tensor& target) const {
    if (target.scalar_type() == type_) return target;
    return keeps_values() ? target.to(type_) : allocate();
  }

  bool keeps_values() const { return device_.is_cuda() && overwrites_input(frame_); }

  bool has_concrete_scalars() const {
    for (int position = 0; position < frame_.overload.arguments(); ++position) {
      if (is_symbolic_number(frame_[position])) return false;
    }
    return true;
  }

  // On meta tensors, the CPU kernel is run on no elements for its checks of scalars.
  void launch(const Tensors& results) const {
    Arguments arguments(frame_);
    Tensors copies;
    for (const int position : frame_.overload.operands) {
      const Tensor* tensor = frame_.tensor(position);
      if (frame_[position].isScalar()) {
        set_constant(arguments[position], frame_[position].toScalar(), dtype_, /*must_fit=*/true);
      } else if (!tensor || device_.is_meta()) {
        continue;
      } else if (is_host_number(*tensor)) {
        set_constant(arguments[position], tensor->item(), dtype_, /*must_fit=*/false);
      } else {
        const auto clobbers = [&](const Tensor& target) { return might_clobber(target, *tensor); };
        // The target's stand-in has been converted already.
        if (!targets_.empty() && tensor->is_same(targets_[0]) && type_ == scalar_type(dtype_) &&
            keeps_values())
          tensor = &results[0];
        const bool is_number = is_wide_number(*tensor, dtype_);
        const at::ScalarType type = is_number ? at::kFloat : scalar_type(dtype_);
        if (tensor->scalar_type() != type || std::ranges::any_of(targets_, clobbers))
          tensor = &copies.emplace_back(tensor->to(type, /*non_blocking=*/false, /*copy=*/true));
        if (is_number)
          arguments[position].device_constant = tensor->const_data_ptr<float>();
        else
          point_at(arguments[position], *tensor, tensor->const_data_ptr());
      }
    }

    Call call{frame_.op.name, dtype_, arguments.data()};
    c10::SmallVector<Argument, 2> outputs;
    for (const Tensor& result : results) {
      Argument& output = outputs.emplace_back();
      if (!result.defined() || device_.is_meta()) continue;
      point_at(output, result, result.mutable_data_ptr());
      call.count = result.numel();
    }
    call.results = outputs.data();
    call.is_in_place = keeps_values();
    call.is_fresh = !call.is_in_place && std::ranges::none_of(targets_, [&](const Tensor& t) {
      return t.scalar_type() == type_;
    });

    const Kernels& kernels =
        frame_.overload.is_backward ? frame_.op.derivative->fused : frame_.op.kernels;
    of::launch(kernels, call, device_);
  }

  const Frame& frame_;
  const at::Device device_;
  const DType dtype_;
  const at::ScalarType type_;
  Tensors targets_;
  const Tensor* plain_ = nullptr;
  Layout layout_;
};

}  // namespace

void run_pointwise(const Frame& frame, c10::DispatchKeySet keys) {
  const OnDevice on(frame, keys);
  frame.finish(PointwiseCall(frame, on.device).run());
}

}  // namespace of
