// Spares a few accumulations into a large tensor of halves the float32 copy of all of it.
#pragma once

#include <vector>

#include "runtime/core/workspace.h"

namespace of {

// A kernel does nothing to `table` but start it, and accumulate into the slices along `axis`
// that `keys` lists. See reduce/partial_upcast.py.
struct Reach {
  Unopened table;
  // The slot of which the table is a subview, or its own.
  int whole;
  int rank, axis;
  Unopened keys;
  int keys_rank;
  // Whether the keys have no other use, so that the kernel may be given others.
  bool may_renumber;
};

// While it lives, it stands in for the call's workspace, if the keys are few. The table's float32
// copy then has only the listed slices: side by side, or else in memory that is otherwise left
// untouched. They are rounded into the table at the end, unless the call has failed.
class Confined final : Workspace {
 public:
  Confined(const Call& call, const Reach& reach);
  Confined(const Confined&) = delete;
  ~Confined();

 private:
  void begin(bool can_fail, bool can_overwrite) override { real_.begin(can_fail, can_overwrite); }
  void settle(int slot, std::initializer_list<int64_t> sizes) override {
    real_.settle(slot, sizes);
  }
  int64_t size(int slot, int axis) const override { return real_.size(slot, axis); }
  int64_t stride(int slot, int axis) override { return real_.stride(slot, axis); }
  bool within(int inner, int outer) const override { return real_.within(inner, outer); }
  bool overwritten(int slot) const override { return real_.overwritten(slot); }
  bool narrow(int slot) const override { return real_.narrow(slot); }
  Strided open(int slot, DType dtype) override;
  void fill(int slot, DType dtype, double value) override {
    real_.fill(slot, started_as(slot, dtype), value);
  }
  void fill(int slot, DType dtype, int64_t value) override {
    real_.fill(slot, started_as(slot, dtype), value);
  }
  void copy(int slot, DType dtype, int source) override {
    real_.copy(slot, started_as(slot, dtype), source);
  }
  void* scratch(int number, int64_t bytes) override {
    return real_.scratch(kOwnScratch + number, bytes);
  }

  enum { kKeysScratch, kSumsScratch, kOwnScratch };

  DType started_as(int slot, DType dtype) const {
    return slot == reach_.whole ? reach_.table.dtype : dtype;
  }
  template <class Key>
  void list_slices(int64_t count);
  template <bool kWidens>
  void move_slices() const;
  template <bool kWidens, DType kHalf>
  void move(int axis, uint16_t* elements, float* sums) const;

  const Call& call_;
  Workspace& real_;
  const Reach reach_;
  int exceptions_;
  bool is_widened_ = false;
  Strided keys_, table_, sums_;
  // Each once, and none out of range.
  std::vector<int64_t> slices_;
};

}  // namespace of
