// Exact tests for overlap, which tell interleaved views of one storage from those that meet.
//
// They also serve meta and functional tensors, whose storages have an identity but no address.
// Where two views of one storage have symbolic sizes, the traced program is guarded on what keeps
// them apart. Of sizes that depend on data they report nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace of {

// Whether two tensors have a byte in common. Strides that are too tangled to tell count as such.
bool share_memory(const at::Tensor& a, const at::Tensor& b);

// Whether two elements of a tensor have one address. With symbolic sizes, that is left to run time.
bool repeats_elements(const at::Tensor& tensor);

// Whether each element of one tensor is the same element of the other.
bool coincide(const at::Tensor& a, const at::Tensor& b);

// Calls `visit(a, b)` with the indices of each two tensors that may share memory, if `a` is among
// the first `written`. It sorts them, so it does not look at every pair.
void each_near_pair(c10::ArrayRef<const at::Tensor*> tensors, size_t written,
                    c10::function_ref<void(size_t, size_t)> visit);

}  // namespace of
