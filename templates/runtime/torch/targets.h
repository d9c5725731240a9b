// torch's rules for a tensor that an in-place or out= call writes to.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

// Checks that a result of this type and shape can be written to the target at a position,
// and resizes an out= tensor, giving it `strides`.
void prepare_target(const Frame& frame, int position, at::ScalarType type,
                    c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides);

// Refuses a target that overlaps itself, another target, or an operand in part. The `out=` of a
// shaped kernel may overlap any operand, since it then goes through a temporary.
void check_overlap(const Frame& frame, int position);

// Refuses a call in which an overlap of its written arguments could change the result.
void check_written(const Frame& frame);

// Replaces each input that such a call would refuse by a copy.
void unshare_inputs(const Frame& frame);

// Whether two tensors lie partly in the same stretch of memory.
bool might_overlap(const Tensor& a, const Tensor& b);

// Whether writing `target` might change an element of `input` before it is read. This is
// the overlap that torch calls too hard to tell, and lets pass.
bool might_clobber(const Tensor& target, const Tensor& input);

}  // namespace of
