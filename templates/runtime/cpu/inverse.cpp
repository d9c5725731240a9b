#include "runtime/core/inverse.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

namespace of {

void invert(const Call& call, std::initializer_list<Inverse> inverses) {
  for (int64_t i = 0; i < std::ssize(inverses) * call.batch; ++i) {
    const Inverse inverse = of_member(inverses.begin()[i / call.batch], i % call.batch);
    const int64_t *keys = inverse.keys.data, count = inverse.count(), elements = inverse.elements();
    const Table& starts = inverse.starts;
    const bool is_shuffled = !std::is_sorted(keys, keys + count);
    // A counting sort. Each entry first holds where its element ends, and is then counted down.
    for (int64_t element = 0; element <= elements; ++element) starts.set(0, element);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t element = std::max<int64_t>(keys[at], 0);
      if (element < elements) starts.set(starts.get(element) + 1, element);
    }
    for (int64_t element = 1; element <= elements; ++element)
      starts.set(starts.get(element - 1) + starts.get(element), element);
    for (int64_t at = count - 1; at >= 0; --at) {
      if (keys[at] < 0 || keys[at] >= elements) continue;
      const int64_t place = starts.get(keys[at]) - 1;
      starts.set(place, keys[at]);
      if (is_shuffled) inverse.order.set(at, place);
    }
    starts.set(is_shuffled, elements + 1);
  }
}

// A counting sort, for no more elements than keys. With few elements, the threads count and move
// a piece of the keys each.
void sort_runs(const Call& call, Table& keys, Table& order, const Table& firsts, const Table& lasts,
               int64_t elements) {
  const int64_t count = keys.footprint.span;
  if (count == 0 || elements == 0) return;
  if (call.batch > 1) {
    Call alone = call;
    alone.batch = 1;
    for (int64_t member = 0; member < call.batch; ++member) {
      const Table own_keys = of_member(keys, member), own_order = of_member(order, member);
      Table sorted_keys = own_keys, sorted_order = own_order;
      sort_runs(alone, sorted_keys, sorted_order, of_member(firsts, member),
                of_member(lasts, member), elements);
      // The next member's sort takes that memory.
      for (int64_t at = 0; at < count; ++at)
        own_keys.set(sorted_keys.get(at), at), own_order.set(sorted_order.get(at), at);
    }
    return;
  }
  // Whole cache lines, so that no two threads count in one.
  const int64_t pitch = divide_up(elements + 1, 8) * 8;
  const int64_t pieces =
      std::clamp<int64_t>(count / std::max<int64_t>(pitch, 2048), 1, at::get_num_threads());
  const int64_t length = divide_up(count, pieces);
  // Zeroed counts, and then the two tables.
  const int64_t room = keys.is_wide || order.is_wide ? count : divide_up(count, 2);
  auto* places = static_cast<int64_t*>(
      call.tensors->scratch(0, (pieces * pitch + 2 * room) * sizeof(int64_t)));
  std::fill_n(places, pieces * pitch, 0);
  const auto moved = [&](Table table, int number) {
    table.data = reinterpret_cast<int32_t*>(places + pieces * pitch + number * room);
    return table;
  };
  const Table sorted_keys = moved(keys, 0), sorted_order = moved(order, 1);
  const auto each_key = [&](auto visit) {
    at::parallel_for(0, pieces, 1, [&](int64_t first, int64_t last) {
      const Table own = keys;
      for (int64_t piece = first; piece < last; ++piece) {
        for (int64_t at = piece * length, end = std::min(at + length, count); at < end; ++at)
          visit(at, own.get(at), places[piece * pitch + own.get(at)]);
      }
    });
  };

  each_key([](int64_t, int64_t, int64_t& tally) { ++tally; });
  for (int64_t element = 0, rank = 0; element <= elements; ++element) {
    if (element < elements) firsts.set(rank, element);
    for (int64_t piece = 0; piece < pieces; ++piece)
      rank += std::exchange(places[piece * pitch + element], int64_t{rank});
    if (element < elements) lasts.set(rank, element);
  }
  each_key([=](int64_t at, int64_t key, int64_t& place) {
    const int64_t rank = place++;
    sorted_keys.set(key, rank), sorted_order.set(order.get(at), rank);
  });
  keys = sorted_keys, order = sorted_order;
}

int64_t owner_lists(int64_t keys, int64_t row, int64_t span, int64_t points) {
  if (keys < 4096 || row <= 0 || points <= 0 || keys < (1 << 18) / row) return 0;
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  // A slice of a row has 512 elements. Listing a key takes as long as adding a few terms.
  const int64_t busy = points * divide_up(span / points, 512);
  return threads >= busy * (row < 8 ? 8 : 4) ? std::min(threads, keys) : 0;
}

}  // namespace of
