#include "runtime/cpu/walk.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace of {
namespace {

// Instructions that make a thread worth waking.
constexpr double kThreadCost = 1 << 17;

}  // namespace

int64_t Walk::advance(int64_t limit) {
  if (first_moving == axes) return 1;
  const Digit* digit = digits + first_moving;
  const int64_t left = digit->extent - at[digit->axis];
  const int64_t taken = std::min(limit, digit->step == 1 ? left : divide_up(left, digit->step));
  for (int64_t count = taken; digit < digits + axes; ++digit, count = 1) {
    if ((at[digit->axis] += count * digit->step) < digit->extent) break;
    at[digit->axis] = 0;
  }
  return taken;
}

void run_walks(const Nest& nest, int form, Jam jam, const void* body, Visit visit) {
  if (nest.points() == 0) return;
  int order[kMaxLoops];
  nest.order(order);
  if (form >= 0) std::stable_partition(order, order + nest.axes, [&](int a) { return a == form; });

  Walk start{.op = nest.call.op, .axes = nest.axes};
  double cost = double(nest.cost) * double(nest.inner_length) * double(nest.repeats) * jam.points;
  int64_t steps = 1;
  for (int i = 0; i < nest.axes; ++i) {
    Walk::Digit& digit =
        start.digits[i] = {order[i], order[i] == jam.axis ? jam.points : 1, nest.extents[order[i]]};
    if (digit.axis == form) {
      digit.step = std::max<int64_t>(kThreadCost / cost / nest.width, 4) * nest.width;
      cost *= std::min(digit.step, digit.extent);
    }
    if (steps == 1 && digit.extent > digit.step) start.steps[digit.axis] = digit.step;
    steps *= divide_up(digit.extent, digit.step);
    start.first_moving += steps == 1;
  }
  at::parallel_for(0, steps, 1 + int64_t(kThreadCost / cost), [&](int64_t begin, int64_t end) {
    Walk walk = start;
    for (int64_t i = 0, rest = begin; rest > 0; ++i) {
      const auto [axis, step, extent] = walk.digits[i];
      walk.at[axis] = rest % divide_up(extent, step) * step;
      rest /= divide_up(extent, step);
    }
    visit(body, walk, end - begin);
  });
}

int64_t shares(int64_t points, int64_t most, int64_t work) {
  if (points <= 0 || work < kThreadCost || at::in_parallel_region()) return 1;
  return std::max<int64_t>(std::min(at::get_num_threads() / points, most), 1);
}

int64_t chunks(int64_t points, int64_t length, int64_t stride) {
  if (points <= 0) return 1;
  // A dense row is cut only to give threads work. A column is cut so that the next columns
  // find its rows still in the cache.
  if (stride <= 1) return points < 32 && length >= (1 << 16) ? length >> 14 : 1;
  return length < 1024 ? 1 : std::max<int64_t>(std::min(length >> 7, (1 << 22) / points), 1);
}

int64_t strips(int64_t rows, int64_t columns) {
  return std::clamp<int64_t>(columns ? divide_up(rows, 16) : rows, 1, 256);
}

}  // namespace of
