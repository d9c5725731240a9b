#include "runtime/cpu/blocks.h"

#include <ATen/Parallel.h>

#include "runtime/core/iteration.h"
#include "runtime/cpu/half.h"

namespace of {
namespace {

// All of a thread's buffers together, sized to stay in the first-level cache.
constexpr unsigned kBufferBytes = 16384;
// Buffers hold a multiple of this many elements, which every lane count divides.
constexpr int64_t kBufferStep = 64;
// Shorter rows are gathered several to a block.
constexpr int64_t kLongRow = 128;

template <class Word>
void copy_words(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count) {
  using Alias [[gnu::may_alias]] = Word;
  Alias* __restrict target = reinterpret_cast<Alias*>(to);
  const Alias* __restrict source = reinterpret_cast<const Alias*>(from);
  if (to_step == 1 && from_step == 0) {
    const Word word = *source;
    for (int64_t i = 0; i < count; ++i) target[i] = word;
  } else if (to_step == 1 && from_step == 1 && count >= 16) {
    std::memcpy(to, from, count * sizeof(Word));
  } else {
    for (int64_t i = 0; i < count; ++i) target[i * to_step] = source[i * from_step];
  }
}

void copy(int size, char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count) {
  switch (size) {
    case 1:
      return copy_words<uint8_t>(to, to_step, from, from_step, count);
    case 2:
      return copy_words<uint16_t>(to, to_step, from, from_step, count);
    case 4:
      return copy_words<uint32_t>(to, to_step, from, from_step, count);
    default:
      return copy_words<uint64_t>(to, to_step, from, from_step, count);
  }
}

template <class H>
void convert_halves(bool is_load, char* halves, char* floats, int64_t count) {
  H* narrowed = reinterpret_cast<H*>(halves);
  float* wide = reinterpret_cast<float*>(floats);
  for (int64_t i = 0; is_load && i < count; i += kHalfStep) widen(narrowed + i, wide + i);
  for (int64_t i = 0; !is_load && i < count; i += kHalfStep) narrow(wide + i, narrowed + i);
}

template <DType kType>
void convert_float8s(bool is_load, char* codes, char* floats, int64_t count) {
  auto* narrowed = reinterpret_cast<uint8_t*>(codes);
  float* wide = reinterpret_cast<float*>(floats);
  for (int64_t i = 0; is_load && i < count; i += kLanes<float>)
    widen_float8<kType, float>(narrowed + i).store(wide + i);
  for (int64_t i = 0; !is_load && i < count; i += kLanes<float>)
    narrow_float8<kType>(Vec<float>::load(wide + i), narrowed + i);
}

// One thread's walk over a range of elements.
class BlockWalk {
 public:
  BlockWalk(const Call& call, const BlockKernel& kernel, const Iteration& iteration, bool stores)
      : call_(call),
        kernel_(kernel),
        iteration_(iteration),
        stores_(stores),
        operands_(stores ? iteration.operands : iteration.inputs),
        step_(kernel.lanes) {
    unsigned width = size_of(compute_dtype(call.dtype));
    for (int i = 0; i < iteration.operands; ++i) {
      DType& own = dtypes_[i] = kernel.dtypes ? kernel.dtypes[i] : call.dtype;
      if (own != compute_dtype(own)) step_ = std::max<int64_t>(step_, kHalfStep);
      if (i >= iteration.inputs && kernel.returns_bool) own = boolean;
      if (i < iteration.inputs && !iteration.arguments[i]->data) own = compute_dtype(own);
      width = std::max<unsigned>(width, size_of(compute_dtype(own)));
    }
    capacity_ = kBufferBytes / (width * (iteration.operands + 1)) & -kBufferStep;
    pitch_ = capacity_ * width;
  }

  void run(int64_t begin, int64_t end) {
    const int64_t row = iteration_.sizes[0];
    std::fill_n(index_, iteration_.axes, 0);
    advance(index_, begin);
    while (begin < end) {
      int64_t count = std::min(capacity_, end - begin);
      if (row >= kLongRow) count = std::min(count, row - index_[0]);
      if (count > step_) count &= -step_;
      run_block(count);
      advance(index_, count);
      begin += count;
    }
  }

 private:
  void advance(int64_t* index, int64_t count) const {
    index[0] += count;
    for (int axis = 0; axis + 1 < iteration_.axes && index[axis] >= iteration_.sizes[axis];
         ++axis) {
      index[axis + 1] += index[axis] / iteration_.sizes[axis];
      index[axis] %= iteration_.sizes[axis];
    }
  }

  void run_block(int64_t count) {
    const int64_t padded = std::max(count, step_);
    void* data[kMaxOperands];
    for (int i = 0; i < operands_; ++i) {
      if (i < iteration_.inputs)
        data[i] = load(i, count, padded);
      else if (!iteration_.arguments[i]->data)
        data[i] = nullptr;
      else
        data[i] = is_half(i) ? buffer(i) : place(i, count, padded);
    }
    filled_ = std::max(filled_, padded);
    try {
      (stores_ ? kernel_.run : kernel_.validate)(kernel_.body, data, padded);
    } catch (const ElementFault& fault) {
      raise(fault, data);
    }
    for (int i = iteration_.inputs; i < operands_; ++i) {
      if (data[i] == buffer(i)) store(i, count, padded);
    }
  }

  char* load(int i, int64_t count, int64_t padded) {
    // A constant's buffer still holds it from the block before.
    if (iteration_.arguments[i]->rank == 0 && filled_ >= padded) return buffer(i);
    if (i == iteration_.numbering) return list_positions(i, count, padded);
    char* elements = place(i, count, padded);
    if (elements == staging(i)) {
      transfer(i, count, /*is_load=*/true);
      const int size = size_of(dtype(i));
      copy(size, elements + count * size, 1, elements + (count - 1) * size, 0, padded - count);
    }
    if (!is_half(i)) return elements;
    convert(dtype(i), /*is_load=*/true, elements, buffer(i), padded);
    return buffer(i);
  }

  // See Note [Positions].
  char* list_positions(int i, int64_t count, int64_t padded) {
    using Positions = Vec<int64_t>;
    int64_t *listed = reinterpret_cast<int64_t*>(buffer(i)), index[kMaxAxes];
    const int64_t step = iteration_.strides[0][i];
    Positions ramp;
    OF_REPEAT(lane, kLanes<int64_t>,
              ramp.parts[lane / ramp.kWidth][lane % ramp.kWidth] = lane * step);
    std::copy_n(index_, iteration_.axes, index);
    for (int64_t done = 0; done < count;) {
      const int64_t end = std::min(count, done + iteration_.sizes[0] - index[0]);
      int64_t next = offset(i, index);
      advance(index, end - done);
      for (; done + kLanes<int64_t> <= end; done += kLanes<int64_t>, next += kLanes<int64_t> * step)
        (ramp + next).store(listed + done);
      for (; done < end; ++done, next += step) listed[done] = next;
    }
    std::fill(listed + count, listed + padded, listed[count - 1]);
    return buffer(i);
  }

  void store(int i, int64_t count, int64_t padded) {
    char* elements = place(i, count, padded);
    if (is_half(i)) convert(dtype(i), /*is_load=*/false, elements, buffer(i), padded);
    if (elements == staging(i)) transfer(i, count, /*is_load=*/false);
  }

  // Where an operand's part of the block lies side by side, still in its own dtype.
  char* place(int i, int64_t count, int64_t padded) {
    int64_t stride = 1;
    bool is_dense = count == padded;
    const int axes = index_[0] + count <= iteration_.sizes[0] ? 1 : iteration_.axes;
    for (int axis = 0; axis < axes; stride *= iteration_.sizes[axis++]) {
      is_dense = is_dense && iteration_.strides[axis][i] == stride;
    }
    return is_dense ? address(i) : staging(i);
  }

  // Copies an operand's part of the block to or from its staging buffer, row by row.
  void transfer(int i, int64_t count, bool is_load) {
    const int size = size_of(dtype(i));
    const int64_t step = iteration_.strides[0][i];
    int64_t index[kMaxAxes];
    std::copy_n(index_, iteration_.axes, index);
    char *staged = staging(i), *memory = address(i);
    while (true) {
      const int64_t run = std::min(count, iteration_.sizes[0] - index[0]);
      if (is_load)
        copy(size, staged, 1, memory, step, run);
      else
        copy(size, memory, step, staged, 1, run);
      if ((count -= run) == 0) return;
      staged += run * size;
      int axis = 0;
      do {
        memory -= index[axis] * iteration_.strides[axis][i] * size;
        index[axis++] = 0;
      } while (index[axis] + 1 == iteration_.sizes[axis]);
      ++index[axis];
      memory += iteration_.strides[axis][i] * size;
    }
  }

  static void convert(DType dtype, bool is_load, char* halves, char* floats, int64_t count) {
    const auto converter = dtype == bf16     ? convert_halves<c10::BFloat16>
                           : dtype == f16    ? convert_halves<c10::Half>
                           : dtype == f8e4m3 ? convert_float8s<f8e4m3>
                                             : convert_float8s<f8e5m2>;
    converter(is_load, halves, floats, count);
  }

  [[noreturn]] void raise(const ElementFault& fault, void* const* data) const {
    const char* names[kMaxOperands];
    Shown values[kMaxOperands];
    for (int i = 0; i < iteration_.inputs; ++i) {
      names[i] = iteration_.arguments[i]->name;
      const int64_t offset = fault.index * size_of(compute_dtype(dtype(i)));
      values[i] = Shown(dtype(i), static_cast<char*>(data[i]) + offset);
    }
    std::string text = describe_fault(fault.message, iteration_.inputs, names, values);
    if (call_.member >= 0) text += ", at index " + std::to_string(call_.member) + " of the lists";
    fail(call_.op, text);
  }

  char* address(int i) const {
    const Argument& tensor = *iteration_.arguments[i];
    if (!tensor.data) return reinterpret_cast<char*>(const_cast<unsigned char*>(tensor.constant));
    return static_cast<char*>(tensor.data) + offset(i, index_) * size_of(dtype(i));
  }

  int64_t offset(int i, const int64_t* index) const {
    int64_t total = 0;
    for (int axis = 0; axis < iteration_.axes; ++axis)
      total += index[axis] * iteration_.strides[axis][i];
    return total;
  }

  DType dtype(int i) const { return dtypes_[i]; }
  bool is_half(int i) const { return dtype(i) != compute_dtype(dtype(i)); }
  char* buffer(int i) { return buffers_ + i * pitch_; }
  // Halves are converted as soon as they are staged, so they all share the last buffer.
  char* staging(int i) { return buffer(is_half(i) ? iteration_.operands : i); }

  const Call& call_;
  const BlockKernel& kernel_;
  const Iteration& iteration_;
  const bool stores_;
  const int operands_;
  int64_t step_;
  DType dtypes_[kMaxOperands];
  int64_t capacity_;
  int64_t pitch_;
  int64_t index_[kMaxAxes];
  int64_t filled_ = 0;
  alignas(64) char buffers_[kBufferBytes];
};

}  // namespace

void run_blocks(const Call& call, const BlockKernel& kernel) {
  // The threads divide the elements of a chain as if its members lay end to end.
  int64_t total = 0;
  for (const Call* member = &call; member; member = member->next) total += member->count;
  const auto pass = [&](bool stores) {
    at::parallel_for(0, total, kernel.grain, [&](int64_t begin, int64_t end) {
      int64_t start = 0;
      for (const Call* member = &call; start < end; start += member->count, member = member->next) {
        const int64_t first = std::max<int64_t>(begin - start, 0);
        const int64_t last = std::min(end - start, member->count);
        if (first >= last) continue;
        const Iteration iteration(*member, kernel.input_positions, kernel.inputs, kernel.results,
                                  kernel.numbering);
        BlockWalk(*member, kernel, iteration, stores).run(first, last);
      }
    });
  };
  // A call that fails must leave the caller's tensors as they were.
  if (kernel.validate && !call.is_fresh) pass(/*stores=*/false);
  if (!call.only_checks) pass(/*stores=*/true);
}

}  // namespace of
