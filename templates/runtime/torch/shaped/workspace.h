// The tensors behind one call of a shaped kernel.
#pragma once

#include "runtime/core/workspace.h"
#include "runtime/torch/shaped/shapes.h"

namespace of {

class TensorWorkspace final : public Workspace {
 public:
  TensorWorkspace(const Frame& frame, Shapes& shapes, at::Device device);

  // The results, with all that the kernel has written.
  Tensors finish();
  // Whether the kernel has been given an in-place call's target to write to.
  bool may_have_overwritten() const { return has_opened_result_ && overwritten(frame_.op.target); }
  // Whether copies stand in for the written arguments.
  bool writes_to_copies() const { return writes_to_copies_; }
  const Tensor& tensor(int slot);

  void begin(bool can_fail, bool can_overwrite) override;
  void settle(int slot, std::initializer_list<int64_t> sizes) override;
  int64_t size(int slot, int axis) const override { return concrete(shapes_.size(slot, axis)); }
  int64_t stride(int slot, int axis) override;
  bool within(int inner, int outer) const override {
    return concrete(shapes_.within(inner, outer));
  }
  bool overwritten(int slot) const override;
  bool narrow(int slot) const override;
  Strided open(int slot, DType dtype) override;
  void fill(int slot, DType dtype, double value) override;
  void fill(int slot, DType dtype, int64_t value) override;
  void copy(int slot, DType dtype, int source) override;
  void* scratch(int number, int64_t bytes) override;

 private:
  struct Held {
    Tensor tensor;
    // A contiguous stand-in, with its dimensions in the declared order.
    Tensor copy;
    bool has_values = false;
  };

  int root(int slot) const {
    return shapes_.slots()[slot].base < 0 ? slot : shapes_.slots()[slot].base;
  }
  bool is_read_only(int slot) const {
    return root(slot) < frame_.op.arguments && !std::ranges::count(frame_.op.written, root(slot));
  }
  // Whether it is a residual that this call does not store.
  bool is_unsaved(int slot) const;
  // The tensor or its stand-in, which has the tensor's values if `keeps_values`.
  const Tensor& opened(int slot, DType dtype, bool keeps_values, Strided& merged);
  const Tensor& opened_to_write(int slot, DType dtype);
  void take_targets(bool can_overwrite);
  void write_back(int slot);

  const Frame& frame_;
  Shapes& shapes_;
  const at::Device device_;
  c10::SmallVector<Held, kUsualSlots> held_;
  c10::SmallVector<c10::DataPtr, 8> scratch_;
  // Copies that a stage may still be reading.
  Tensors retired_;
  bool has_opened_result_ = false, writes_to_copies_ = false;
};

}  // namespace of
