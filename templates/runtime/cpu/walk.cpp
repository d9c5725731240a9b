#include "runtime/cpu/walk.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace of {
namespace {

// Instructions that make a thread worth waking.
constexpr double kThreadCost = 1 << 17;

}  // namespace

Walk::Leg Walk::advance(int64_t limit) {
  if (moving == 0) return {1, 1};
  const auto left = [&](const Digit& digit) {
    const int64_t rest = digit.extent - at[digit.axis];
    return digit.step == 1 ? rest : divide_up(rest, digit.step);
  };
  const int64_t length = std::min(limit, left(digits[0]));
  const bool is_whole = moving > 1 && length == digits[0].steps;
  const int64_t runs = is_whole ? std::min(limit / length, left(digits[1])) : 1;
  for (int64_t i = is_whole, count = is_whole ? runs : length; i < moving; ++i, count = 1) {
    const Digit& digit = digits[i];
    if ((at[digit.axis] += count * digit.step) < digit.extent) break;
    at[digit.axis] = 0;
  }
  return {runs, length};
}

void run_walks(const Nest& nest, int version, Jam jam, const void* body, Visit visit) {
  if (nest.points() == 0) return;
  int order[kMaxLoops];
  nest.order(order);
  if (version >= 0)
    std::stable_partition(order, order + nest.axes, [&](int a) { return a == version; });

  Walk start{.op = nest.call.op};
  double cost = double(nest.cost) * double(nest.inner_length) * double(nest.repeats) * jam.points;
  int64_t steps = 1;
  for (int i = 0; i < nest.axes; ++i) {
    const int axis = order[i];
    const int64_t extent = nest.extents[axis];
    int64_t step = axis == jam.axis ? jam.points : 1;
    if (axis == version) {
      step = std::max<int64_t>(kThreadCost / cost / nest.width, 4) * nest.width;
      cost *= std::min(step, extent);
      start.stretch = step, start.extent = extent;
    }
    if (extent > step) start.digits[start.moving++] = {axis, step, extent, divide_up(extent, step)};
    steps *= divide_up(extent, step);
  }
  const Walk::Digit &inner = start.digits[0], &outer = start.digits[1];
  if (start.moving > 0) start.steps[inner.axis] = inner.step;
  if (start.moving > 1) {
    start.carries[inner.axis] = -inner.steps * inner.step;
    start.carries[outer.axis] = outer.step;
  }
  const int64_t grain = 1 + int64_t(kThreadCost / cost);
  at::parallel_for(0, steps * nest.call.batch, grain, [&](int64_t begin, int64_t end) {
    Walk walk = start;
    int64_t member = begin < steps ? 0 : begin / steps;
    for (int64_t i = 0, rest = begin - member * steps; rest > 0; ++i) {
      const Walk::Digit& digit = walk.digits[i];
      walk.at[digit.axis] = rest % digit.steps * digit.step;
      rest /= digit.steps;
    }
    // A walk that has taken its last step is back at its start, for the next member.
    for (; begin < end; begin = ++member * steps) {
      const AsMember running(member);
      visit(body, walk, std::min(end, (member + 1) * steps) - begin);
    }
  });
}

int64_t shares(int64_t points, int64_t most, int64_t work) {
  if (points <= 0 || work < kThreadCost || at::in_parallel_region()) return 1;
  return std::max<int64_t>(std::min(at::get_num_threads() / points, most), 1);
}

int64_t chunks(int64_t terms, int64_t, bool is_row, bool is_shared) {
  // A dense row is cut only to give threads work. A column is cut so that the next columns
  // find its rows still in the cache.
  if (is_row) return terms < 1 << 16 ? 1 : std::min<int64_t>(terms >> 14, 1 << 14);
  const int64_t most = is_shared ? std::max<int64_t>(terms >> 14, 32) : 1 << 14;
  return terms < 1024 ? 1 : std::min({terms >> 7, most, int64_t{1 << 14}});
}

bool spreads_chunks(int64_t points, int64_t chunks, int64_t, bool is_row, int64_t passes) {
  const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  if (threads > 1 && points < 4 * threads) return true;
  // All points then work through one chunk before the next. But a row should stay for its passes.
  return (!is_row || passes == 1) && points <= (1 << 22) / chunks;
}

int64_t strips(int64_t rows, int64_t columns) {
  return std::clamp<int64_t>(columns ? divide_up(rows, 16) : rows, 1, 256);
}

}  // namespace of
