#include "runtime/cuda/geometry.h"

#include <algorithm>
#include <cstdlib>

namespace of::cuda {
namespace {

// Tiling turns two axes into four.
constexpr int kPlainAxes = kKernelAxes - 2;
// A tile is this many bytes along axis 0, and as long across as a block has threads for.
constexpr int64_t kTileBytes = 64;
constexpr int64_t kMinTileAcross = 8;

class Planner {
 public:
  Planner(const Iteration& iteration, const int* sizes, int input_size, const Limits& limits)
      : it_(iteration),
        axes_(std::min(iteration.axes, kPlainAxes)),
        input_size_(input_size),
        sizes_(sizes),
        limits_(limits) {}

  int element_size(int operand) const { return sizes_[operand]; }

  Geometry plan(char* const* data) const {
    const int width = kVectorBytes / input_size_;
    // Next to no call has only a constant to read, so pointwise.cuh has no wide kernel for it.
    const bool is_constant = it_.inputs == 1 && !data[0];
    bool is_wide = !is_constant && (axes_ == 1 || it_.sizes[0] >= width);
    for (int i = it_.inputs; i < it_.operands; ++i) {
      is_wide = is_wide && (!data[i] || is_packed(data[i], i, width));
    }
    const Geometry geometry = plan(data, is_wide ? width : 1);
    return geometry.width == 1 || geometry.is_flat || geometry.fits_32bit ? geometry
                                                                          : plan(data, 1);
  }

 private:
  Geometry plan(char* const* data, int width) const {
    Geometry g;
    g.width = width;
    g.is_flat = axes_ == 1 && width > 1;
    g.axes = 0;
    for (int i = 0; i < it_.operands; ++i) {
      g.data[i] = data[i];
      g.steps[i] = it_.strides[0][i];
      g.is_packed[i] = data[i] && (width == 1 || is_packed(data[i], i, width));
      g.is_flat = g.is_flat && (!data[i] || g.steps[i] == 1);
    }

    const int across = transposed_axis();
    const auto add = [&](int axis, int64_t size, int64_t scale) {
      Geometry::Axis& added = g.axis[g.axes++];
      added.size = size;
      for (int i = 0; i < it_.operands; ++i) added.strides[i] = it_.strides[axis][i] * scale;
      added.strides[it_.operands] = axis == 0 ? scale : 0;
      added.strides[it_.operands + 1] = axis != 0 && axis == across ? scale : 0;
    };
    g.extents[0] = it_.sizes[0];
    g.extents[1] = across ? it_.sizes[across] : 1;
    if (across) {
      const int64_t along =
          std::min(kTileBytes / input_size_ / width, divide_up(g.extents[0], width));
      const int64_t tall = std::min(std::max(kThreads / along, kMinTileAcross), g.extents[1]);
      add(0, along, width);
      add(across, tall, 1);
      add(0, divide_up(g.extents[0], along * width), along * width);
      add(across, divide_up(g.extents[1], tall), tall);
    } else {
      add(0, divide_up(g.extents[0], width), width);
    }
    for (int axis = 1; axis < axes_; ++axis) {
      if (axis != across) add(axis, it_.sizes[axis], 1);
    }

    g.points = 1;
    for (int axis = 0; axis < g.axes; ++axis) g.points *= g.axis[axis].size;
    int64_t largest = g.points;
    for (int i = 0; i < it_.operands + 2; ++i) {
      int64_t reach = i < it_.operands ? (width - 1) * g.steps[i] : width;
      for (int axis = 0; axis < g.axes; ++axis)
        reach += (g.axis[axis].size - 1) * g.axis[axis].strides[i];
      largest = std::max(largest, reach);
    }
    g.fits_32bit = limits_.allows_32bit && largest <= INT32_MAX;
    return g;
  }

  bool is_packed(const char* data, int operand, int width) const {
    bool aligned = reinterpret_cast<uintptr_t>(data) % (width * element_size(operand)) == 0;
    for (int axis = 1; axis < axes_; ++axis)
      aligned = aligned && it_.strides[axis][operand] % width == 0;
    return aligned && it_.strides[0][operand] == 1;
  }

  // The axis along which some input is dense, if that input is not dense along axis 0.
  // Neighbouring threads then cover a tile of both axes, so that no access wastes a sector.
  int transposed_axis() const {
    for (int i = 0; i < it_.inputs; ++i) {
      if (i == it_.numbering) continue;
      for (int axis = 1; axis < axes_ && it_.strides[0][i] > 1; ++axis) {
        if (it_.strides[axis][i] == 1 && it_.sizes[axis] >= kMinTileAcross) return axis;
      }
    }
    return 0;
  }

  const Iteration& it_;
  const int axes_;
  const int input_size_;
  const int* const sizes_;
  const Limits& limits_;
};

}  // namespace

Limits Limits::current() {
  Limits limits;
  if (const char* blocks = std::getenv("OPFORGE_CUDA_MAX_BLOCKS")) {
    limits.max_blocks = std::clamp<int64_t>(std::atoll(blocks), 1, limits.max_blocks);
  }
  const char* wide = std::getenv("OPFORGE_CUDA_FORCE_64BIT");
  limits.allows_32bit = !wide || !std::atoi(wide);
  return limits;
}

unsigned grid_size(int64_t items, int64_t items_per_block, const Limits& limits) {
  return std::min(divide_up(items, items_per_block), limits.max_blocks);
}

void for_each_geometry(const Iteration& iteration, int input_size, int result_size,
                       const Limits& limits, const std::function<void(const Geometry&)>& launch) {
  int sizes[kMaxOperands];
  for (int i = 0; i < iteration.operands; ++i)
    sizes[i] = i < iteration.inputs ? input_size : result_size;
  for_each_geometry(iteration, sizes, input_size, limits, launch);
}

void for_each_geometry(const Iteration& iteration, const int* sizes, int largest,
                       const Limits& limits, const std::function<void(const Geometry&)>& launch) {
  const Planner planner(iteration, sizes, largest, limits);
  int64_t launches = 1;
  for (int axis = kPlainAxes; axis < iteration.axes; ++axis) launches *= iteration.sizes[axis];
  for (int64_t number = 0; number < launches; ++number) {
    char* data[kMaxOperands];
    for (int i = 0; i < iteration.operands; ++i) {
      int64_t offset = 0, rest = number;
      for (int axis = kPlainAxes; axis < iteration.axes; rest /= iteration.sizes[axis++]) {
        offset += rest % iteration.sizes[axis] * iteration.strides[axis][i];
      }
      data[i] = static_cast<char*>(iteration.arguments[i]->data) + offset * planner.element_size(i);
    }
    launch(planner.plan(data));
  }
}

}  // namespace of::cuda
