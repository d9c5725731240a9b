// Everything that differs, or might, between the supported versions of torch.
#pragma once

#include <torch/csrc/autograd/function.h>

// From ATen/autocast_mode.h, which includes every op's header. A change fails at link time.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device);
TORCH_API Tensor cached_cast(ScalarType type, const Tensor& tensor, DeviceType device);
}  // namespace at::autocast

namespace of {

// Nodes are held by shared_ptr in torch 2.11, and by intrusive_ptr later.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class Node, class Base = torch::autograd::Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<NodePointer, std::shared_ptr<Base>>) {
    // Plain `delete` would recurse down a long graph. The name is found through Base.
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](Base* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace of
