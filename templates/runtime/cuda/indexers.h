// From a point's number to its place in each operand. See geometry.h.
#pragma once

#include "runtime/cuda/geometry.h"

namespace of::cuda {

template <class Index, int kOperands>
struct Place {
  Index offsets[kOperands];
  // The point's elements that exist: fewer than the width at the end of a row.
  int count;
};

template <class Index>
struct Divider;

// Division of a number below 2**31 as a multiplication and a shift. Doubling the number lets a
// divisor of 1 have a multiplier that fits.
template <>
struct Divider<uint32_t> {
  Divider() = default;
  explicit Divider(int64_t by) : divisor(by), shift(0) {
    while ((int64_t{1} << shift) < by) ++shift;
    multiplier = divide_up(int64_t{1} << (31 + shift), by);
  }
  OF_INLINE uint32_t divide(uint32_t n) const {
#if defined(__CUDA_ARCH__)
    return __umulhi(2 * n, multiplier) >> shift;
#else
    return uint64_t{2 * n} * multiplier >> 32 >> shift;
#endif
  }

  uint32_t divisor, multiplier, shift;
};

// A GPU takes dozens of instructions to divide, so small numbers go the short way.
template <>
struct Divider<uint64_t> {
  Divider() = default;
  explicit Divider(int64_t by) : divisor(by), narrow(by <= INT32_MAX ? by : 1) {}
  OF_INLINE uint64_t divide(uint64_t n) const {
    return (n | divisor) <= INT32_MAX ? narrow.divide(n) : n / divisor;
  }

  uint64_t divisor;
  Divider<uint32_t> narrow;
};

template <int kOperands, int kWidth>
struct FlatIndexer {
  using Index = uint64_t;

  explicit FlatIndexer(const Geometry& geometry)
      : points(geometry.points), extent(geometry.extents[0]) {}

  OF_INLINE Index step(int) const { return 1; }

  OF_INLINE Place<Index, kOperands> locate(Index point) const {
    Place<Index, kOperands> place;
    const Index first = point * kWidth;
    for (int i = 0; i < kOperands; ++i) place.offsets[i] = first;
    place.count = point + 1 < points ? kWidth : int(extent - first);
    return place;
  }

  Index points, extent;
};

template <class IndexType, int kOperands, int kWidth>
struct NestedIndexer {
  using Index = IndexType;

  explicit NestedIndexer(const Geometry& geometry)
      : points(geometry.points),
        extents{Index(geometry.extents[0]), Index(geometry.extents[1])},
        axes(geometry.axes) {
    for (int i = 0; i < kOperands; ++i) steps[i] = geometry.steps[i];
    for (int axis = 0; axis < axes; ++axis) {
      sizes[axis] = Divider<Index>(geometry.axis[axis].size);
      for (int i = 0; i < kOperands + 2; ++i) strides[axis][i] = geometry.axis[axis].strides[i];
    }
  }

  OF_INLINE Index step(int operand) const { return steps[operand]; }

  OF_INLINE Place<Index, kOperands> locate(Index point) const {
    Index sums[kOperands + 2] = {};
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = 0; axis < axes; ++axis) {
      const Index rest = sizes[axis].divide(point), digit = point - rest * sizes[axis].divisor;
      for (int i = 0; i < kOperands + 2; ++i) sums[i] += digit * strides[axis][i];
      point = rest;
    }
    Place<Index, kOperands> place;
    for (int i = 0; i < kOperands; ++i) place.offsets[i] = sums[i];
    const Index along = sums[kOperands], across = sums[kOperands + 1];
    const Index left = along < extents[0] && across < extents[1] ? extents[0] - along : 0;
    place.count = left < kWidth ? int(left) : kWidth;
    return place;
  }

  Index points, extents[2], steps[kOperands];
  int axes;
  Divider<Index> sizes[kKernelAxes];
  Index strides[kKernelAxes][kOperands + 2];
};

}  // namespace of::cuda
