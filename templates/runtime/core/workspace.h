// How a shaped kernel reaches its tensors. The torch glue implements this.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "runtime/core/call.h"

namespace of {

// The most axes in a declaration, and in a stage with its axis of chunks.
constexpr int kMaxLoops = 13;

// A tensor with one stride for each declared axis. A group of axes counts as one.
struct Strided {
  void* data;
  int64_t sizes[kMaxLoops];
  int64_t strides[kMaxLoops];
  // From one member of a batch to the next. See Note [A batch of calls].
  int64_t batch_bytes = 0;
};

// Slots count the op's arguments, then its results, then the body's other tensors.
class Workspace {
 public:
  // Settles where the results go: into the caller's tensors, if nothing can be lost.
  virtual void begin(bool can_fail, bool can_overwrite) = 0;
  // Gives a new tensor the lengths of its declared axes, now that the data has shown them.
  virtual void settle(int slot, std::initializer_list<int64_t> sizes) = 0;

  virtual int64_t size(int slot, int axis) const = 0;
  virtual int64_t stride(int slot, int axis) = 0;
  // Whether one group of axes is nowhere longer than another.
  virtual bool within(int inner, int outer) const = 0;
  // Whether the result is being written straight into this argument.
  virtual bool overwritten(int slot) const = 0;
  // Whether its elements load as a wider type, as halves do.
  virtual bool narrow(int slot) const = 0;

  // The tensor, or a copy if a group's axes do not merge or the dtype is another. What is
  // written to a copy reaches the tensor before anything else can read it.
  virtual Strided open(int slot, DType dtype) = 0;

  // These give values to all of what `open` would return.
  virtual void fill(int slot, DType dtype, double value) = 0;
  virtual void fill(int slot, DType dtype, int64_t value) = 0;
  virtual void copy(int slot, DType dtype, int source) = 0;

  // Memory that lasts to the end of the call, or until this number is asked for again.
  // Generated code leaves number 0 to the runtime.
  virtual void* scratch(int number, int64_t bytes) = 0;

 protected:
  ~Workspace() = default;
};

struct Unopened {
  int slot;
  DType dtype;
};

template <class T>
void fill(const Call& call, Unopened tensor, T value) {
  using Widest = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
  call.tensors->fill(tensor.slot, tensor.dtype, Widest(value));
}

inline void copy(const Call& call, Unopened tensor, Unopened source) {
  call.tensors->copy(tensor.slot, tensor.dtype, source.slot);
}

}  // namespace of
