// The shapes of one call of a shaped kernel, as its shape function works them out.
#pragma once

#include "runtime/torch/arguments.h"
#include "runtime/torch/shaped/shape_call.h"

namespace of {

// A call with more than these allocates room for them.
constexpr int kUsualSlots = 16;

// A declared tensor.
struct Slot {
  struct Axis {
    // A stretch of `dimensions`. It is empty for the axis that a 0-d tensor stands in for.
    int first, count;
    c10::SymInt size;
  };

  bool is_declared = false;
  DType dtype;
  c10::SymDimVector sizes;
  // The tensor's dimensions, in the order of the declared axes. A batch's comes ahead of those.
  c10::DimVector dimensions;
  c10::SmallVector<Axis, 4> axes;
  // The argument whose stride order it takes, and the slot of which it is a subview.
  int like = -1, base = -1;
};

class Shapes final : public ShapeCall {
 public:
  // Runs the op's shape function, which raises if the arguments do not fit.
  // A length that depends on data is zero until it is settled, unless `lengths` has it.
  explicit Shapes(const Frame& frame, c10::SymIntArrayRef lengths = {});

  // How many such lengths the results have.
  int64_t unknowns() const { return unknowns_; }
  void settle(int slot, c10::IntArrayRef sizes);

  // How many members a batched op has. See Note [The batched op].
  const c10::SymInt& batch() const { return batch_; }
  int variant() const { return variant_; }
  const Argument* arguments() const { return arguments_.data(); }
  c10::ArrayRef<Slot> slots() const { return slots_; }
  // For a new tensor.
  c10::SymDimVector strides(int slot) const;

  const Argument& operator[](int position) const override { return arguments()[position]; }
  Size symbol(int position) const override;
  Size symbol(int position, int64_t item) const override;
  bool takes(int variant, DTypes dtypes) override;
  [[noreturn]] void refuse_dtypes() const override;
  void match(int slot, const char* name, Pattern pattern, const char* text) override;
  void create(int slot, const char* name, Pattern pattern, int like) override;
  void subview(int slot, const char* name, Pattern pattern, int base) override;
  Size size(int slot, int axis) const override { return slots_[slot].axes[axis].size; }
  Size unknown(int number) override;
  Truth within(int inner, int outer) const override;

 private:
  struct Group {
    c10::SymDimVector sizes;
    const char* giver;
    // Whether a 0-d tensor gave it. Others with this group may then be 0-d as well.
    bool is_from_scalar;
  };

  [[noreturn]] void refuse(const char* message, std::vector<std::string> values) const override;

  // Once the shape function has seen one member, gives each tensor its first dimension.
  void add_batch();
  const Group* known(const Declared& item) const;
  bool may_be_scalar(Pattern pattern) const;
  int64_t dimension(const char* name, int64_t place, int64_t rank) const;
  // Gives each axis its dimensions. `counts` says how many.
  void arrange(Slot& slot, const char* name, Pattern pattern, c10::IntArrayRef counts) const;

  const Frame& frame_;
  const Arguments arguments_;
  const c10::SymIntArrayRef lengths_;
  // Each argument's dtype, or Undefined if it is no tensor.
  c10::SmallVector<at::ScalarType, kUsualSlots> given_;
  int variant_ = 0, unknowns_ = 0;
  c10::SymInt batch_ = 1;
  c10::SmallVector<Slot, kUsualSlots> slots_;
  c10::SmallVector<std::optional<Group>, 6> groups_;
  // The last argument at which variants have failed to match, and what they took there.
  int mismatch_ = -1;
  c10::SmallVector<DType, 10> wanted_;
};

}  // namespace of
