#include "runtime/torch/unbroadcast.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/cat.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>

#include "runtime/torch/derivatives.h"
#include "runtime/torch/registry.h"

namespace of {
namespace {

// The most pieces, and the least length of one along the axis that is cut.
constexpr int64_t kMaxPieces = 32, kMinLength = 8;

bool is_one(const c10::SymInt& size) { return size.maybe_as_int() == 1; }

Tensor serial_sum(const Tensor& terms, at::IntArrayRef axes) {
  const auto restore =
      c10::make_scope_exit([n = at::get_num_threads()] { omp_set_num_threads(n); });
  omp_set_num_threads(1);  // For this thread alone.
  return terms.sum(axes, /*keepdim=*/true, at::toOpMathType(terms.scalar_type()));
}

Tensor sum_in_pieces(const Tensor& terms, at::IntArrayRef axes) {
  if (terms.is_meta() || !is_summed_in_parallel(terms)) return serial_sum(terms, axes);
  const at::IntArrayRef sizes = terms.sizes();
  const int64_t longest = std::ranges::max_element(sizes) - sizes.begin();
  const int64_t count = std::min(terms.numel() / at::internal::GRAIN_SIZE,
                                 std::clamp<int64_t>(sizes[longest] / kMinLength, 1, kMaxPieces));
  std::vector<Tensor> pieces = terms.detach().chunk(count, longest);
  at::parallel_for(0, pieces.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pieces[i] = serial_sum(pieces[i], axes);
  });
  return serial_sum(at::cat(pieces, longest), axes);
}

}  // namespace

UnitAxes unit_axes(c10::SymIntArrayRef sizes) {
  UnitAxes found;
  for (const c10::SymInt& size : sizes) found.push_back(is_one(size));
  return found;
}

bool is_summed_in_parallel(const Tensor& tensor) {
  const std::optional<int64_t> count = tensor.sym_numel().maybe_as_int();
  return tensor.is_cpu() && (!count || *count >= at::internal::GRAIN_SIZE);
}

Tensor unbroadcast(Tensor gradient, const UnitAxes& input) {
  if (!gradient.defined() || gradient.layout() != at::kStrided || !is_summed_in_parallel(gradient))
    return gradient;
  std::vector<int64_t> axes;
  for (int64_t axis = 0, own = std::ssize(input) - gradient.dim(); axis < gradient.dim(); ++axis) {
    if ((axis + own < 0 || input[axis + own]) && !is_one(gradient.sym_size(axis)))
      axes.push_back(axis);
  }
  if (axes.empty()) return gradient;
  if (is_watched(gradient)) return serial_sum(gradient, axes);
  static const auto sum = own_op("_opforge_sum").typed<decltype(sum_in_pieces)>();
  return sum.call(gradient, axes);
}

void define_sum() {
  implement(define_schema(torch::schema("_opforge_sum(Tensor terms, int[] axes) -> Tensor"),
                          {at::Tag::pt2_compliant_tag}),
            c10::DispatchKey::CompositeExplicitAutograd,
            torch::CppFunction(TORCH_FN(sum_in_pieces)));
}

}  // namespace of
