// Exact tests for overlap, which tell interleaved views of one storage from those that meet.
//
// They also serve meta and functional tensors, whose storages have an identity but no address. Of
// a tensor with symbolic sizes they report nothing, and leave that to the call that has values.
#pragma once

#include <ATen/core/Tensor.h>

namespace of {

// Whether two tensors have a byte in common. Strides that are too tangled to tell count as such.
bool share_memory(const at::Tensor& a, const at::Tensor& b);

// Whether two elements of a tensor have one address.
bool repeats_elements(const at::Tensor& tensor);

// Of two tensors that share memory, whether each element of one is the same element of the other.
bool coincide(const at::Tensor& a, const at::Tensor& b);

}  // namespace of
