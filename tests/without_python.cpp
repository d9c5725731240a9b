// A libtorch program that is linked with the tutorial's library. It prints a result and a gradient,
// then an error, then the binaries that it has loaded.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <fstream>
#include <iostream>

int main() {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("my_ops::segment_sum", "");
  const at::Tensor values = at::ones({3, 40}).requires_grad_();
  std::vector<c10::IValue> stack = {values, at::arange(3).clamp_max(1), 2};
  op.callBoxed(stack);
  const at::Tensor sums = stack[0].toTensor();
  sums.square().sum().backward();
  std::cout << sums[1][0].item<float>() << ' ' << values.grad()[2][0].item<float>() << '\n';
  try {
    stack = {values, at::arange(3), 2};
    op.callBoxed(stack);
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << '\n';
  }
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
}
