#include "runtime/core/views.h"

namespace of {

constinit thread_local uint32_t cpu_member = 0;

Footprint::Footprint(const Strided& tensor, int rank, int element_size) : span(1), is_narrow(true) {
  bool is_empty = false;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = tensor.sizes[axis], stride = size > 1 ? tensor.strides[axis] : 0;
    is_empty = is_empty || size == 0;
    is_narrow = is_narrow && size < kNarrowLimit && stride <= INT32_MAX / element_size;
    span += (size - 1) * stride;
  }
  if (is_empty) span = 0;
}

Strided allocate(const Call& call, int number, DType dtype, int rank, const int64_t* sizes) {
  Strided tensor;
  int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = count;
    call.require(
        !__builtin_mul_overflow(count, sizes[axis], &count) && count < INT64_MAX / 16 / call.batch,
        "a temporary would have too many elements");
  }
  const int64_t bytes = count * size_of(dtype);
  // Each member's starts a cache line, as a call's own does.
  if (call.batch > 1) tensor.batch_bytes = divide_up(bytes, 64) * 64;
  tensor.data = call.tensors->scratch(number, (call.batch - 1) * tensor.batch_bytes + bytes);
  return tensor;
}

}  // namespace of
