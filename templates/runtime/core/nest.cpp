#include "runtime/core/nest.h"

#include <algorithm>
#include <numeric>

namespace of {

Nest::Nest(const Call& call, int axes, const int64_t* given, int width, int64_t inner_length,
           int cost)
    : call(call),
      axes(axes),
      width(width),
      inner_length(std::max<int64_t>(inner_length, 1)),
      cost(std::max(cost, 1)) {
  for (int axis = 0; axis < axes; ++axis) extents[axis] = std::max<int64_t>(given[axis], 0);
}

void Nest::follow(uintptr_t address, int element_size, int rank, const int64_t* tensor_strides,
                  const int* moves) {
  for (int axis = 0; axis < axes; ++axis) {
    if (moves[axis] >= 0 && strides[axis] == 0) strides[axis] = tensor_strides[moves[axis]];
  }
  const int moved = std::min(width, 16 / element_size);
  is_aligned = is_aligned && address % (moved * element_size) == 0;
  for (int axis = 0; axis < rank; ++axis)
    is_aligned = is_aligned && (tensor_strides[axis] == 1 || tensor_strides[axis] % moved == 0);
}

bool Nest::fits(std::initializer_list<int64_t> terms) {
  int64_t total = 0;
  for (const int64_t term : terms) total += std::abs(std::clamp(term, -kNarrowLimit, kNarrowLimit));
  return total < kNarrowLimit;
}

int64_t Nest::points() const {
  if (std::count(extents, extents + axes, 0)) return 0;
  int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) {
    call.require(!__builtin_mul_overflow(count, extents[axis], &count),
                 "a grid has more than 2**63 points");
  }
  return count;
}

bool Nest::is_dense(int axis) const {
  for (int other = 0; other < axes; ++other) {
    const bool is_closer = strides[other] && (strides[other] < strides[axis] || !strides[axis]);
    if (extents[other] > 1 && is_closer) return false;
  }
  return true;
}

void Nest::order(int* sorted) const {
  // An axis that moves through no tensor goes outside. Among equals, the later goes inside.
  const auto key = [&](int axis) { return std::pair(uint64_t(strides[axis] - 1), -axis); };
  std::iota(sorted, sorted + axes, 0);
  std::sort(sorted, sorted + axes, [&](int a, int b) { return key(a) < key(b); });
}

int Nest::best(std::initializer_list<Offer> offers, int64_t row_stride,
               const CostWeights& weights) const {
  if (!is_narrow || points() == 0) return kScalar;
  int version = kScalar;
  double top = weights.scalar / width;
  const bool has_dense_axis = std::any_of(offers.begin(), offers.end(), [&](Offer offer) {
    return offer.is_regular && offer.version >= 0 && strides[offer.version] == 1;
  });
  for (const Offer& offer : offers) {
    if (!offer.is_regular && largest_span > INT32_MAX) continue;
    if (offer.version == kPoints) {
      if (weights.points > top) version = kPoints, top = weights.points;
      continue;
    }
    const bool is_rows = offer.version == kRows;
    if (is_rows && takes_rows) {
      if (*takes_rows) return kRows;
      continue;
    }
    const int64_t length = is_rows ? inner_length : extents[offer.version];
    double score = double(length) / double(divide_up(length, width) * width);
    if (is_rows) {
      const double row = has_dense_axis && !offer.is_regular ? weights.gathered_row : weights.row;
      score *= row_stride > 1               ? weights.strided / 2
               : length < weights.short_row ? weights.strided
                                            : row;
    } else {
      score *= is_dense(offer.version) && (inner_length == 1 || strides[offer.version] <= 1)
                   ? 1
                   : weights.strided;
    }
    if (!is_rows && !is_aligned && is_dense(offer.version) && length < 32 * width)
      score *= weights.ragged;
    score *= offer.is_regular ? 1
             : is_aligned     ? weights.irregular
                              : weights.irregular_and_unaligned;
    if (score > top) version = offer.version, top = score;
  }
  return version;
}

}  // namespace of
