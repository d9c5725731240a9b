#include "runtime/core/iteration.h"

#include <algorithm>

namespace of {
namespace {

// The stride along an axis counted from the last, which is 0 where it is broadcast.
int64_t broadcast_stride(const Argument& tensor, int from_last) {
  const int axis = tensor.rank - 1 - from_last;
  return tensor.data && axis >= 0 && tensor.sizes[axis] != 1 ? tensor.strides[axis] : 0;
}

}  // namespace

Iteration::Iteration(const Call& call, const int* input_positions, int inputs, int results,
                     int numbering)
    : inputs(inputs), numbering(numbering), operands(inputs + results), axes(0) {
  for (int i = 0; i < inputs; ++i) arguments[i] = &call[input_positions[i]];
  for (int i = 0; i < results; ++i) arguments[inputs + i] = &call.results[i];
  const Argument& lead = *std::find_if(call.results, call.results + results,
                                       [](const Argument& result) { return result.data; });
  if (numbering >= 0) number(lead);

  int order[kMaxAxes];
  int count = 0;
  for (int axis = 0; axis < lead.rank; ++axis) {
    if (lead.sizes[lead.rank - 1 - axis] != 1) order[count++] = axis;
  }
  std::sort(order, order + count,
            [&](int a, int b) { return broadcast_stride(lead, a) < broadcast_stride(lead, b); });

  for (int k = 0; k < count; ++k) {
    bool continues = axes > 0;
    for (int i = 0; i < operands; ++i) {
      strides[axes][i] = broadcast_stride(*arguments[i], order[k]);
      continues = continues && strides[axes][i] == strides[axes - 1][i] * sizes[axes - 1];
    }
    const int64_t size = lead.sizes[lead.rank - 1 - order[k]];
    if (continues)
      sizes[axes - 1] *= size;
    else
      sizes[axes++] = size;
  }
  if (axes == 0) {
    sizes[axes++] = 1;
    for (int i = 0; i < operands; ++i) strides[0][i] = arguments[i]->data != nullptr;
  }
}

void Iteration::number(const Argument& lead) {
  const int rank = std::clamp<int64_t>(arguments[numbering]->number.i64, 0, lead.rank);
  const int64_t* counted = lead.sizes + lead.rank - rank;
  position_strides_.assign(rank, 1);
  for (int axis = rank - 1; axis > 0; --axis)
    position_strides_[axis - 1] = position_strides_[axis] * counted[axis];
  positions_.name = "position";
  positions_.data = reinterpret_cast<void*>(kOrigin);
  positions_.rank = rank;
  positions_.sizes = counted;
  positions_.strides = position_strides_.data();
  arguments[numbering] = &positions_;
}

}  // namespace of
