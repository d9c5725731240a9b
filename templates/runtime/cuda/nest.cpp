#include "runtime/cuda/nest.h"

#include <algorithm>

namespace of {
namespace {

// About as many threads as a large GPU runs at once.
constexpr int64_t kManyThreads = 1 << 18;

// Neighbouring threads follow the dense axis whatever the version, so strided lanes cost little.
constexpr CostWeights kWeights = {.strided = 0.7,
                                  .irregular = 0.9,
                                  .irregular_and_unaligned = 0.5,
                                  .ragged = 0.3,
                                  .row = 4,
                                  .gathered_row = 0.5,
                                  .scalar = 1,
                                  .short_row = 16};

// The vectors that a thread takes of a row, if there are rows enough.
constexpr int kIterationsOfRow = 4;

// Where no version's lanes are neighbours, each lane works through memory of its own. If that is
// many elements for each point, the cache loses a sector before its lane has read it all.
bool would_thrash(const Nest& nest, std::initializer_list<Offer> offers) {
  const auto is_dense = [&](Offer offer) {
    return offer.version >= 0 && nest.is_dense(offer.version);
  };
  return nest.largest_span / 16 >= nest.points() &&
         std::none_of(offers.begin(), offers.end(), is_dense);
}

}  // namespace

int64_t chunks(int64_t terms, int64_t length, bool is_row, bool is_shared) {
  if (is_row) {
    // A team takes about eight iterations. A short inner loop counts as one, with its small team.
    const int64_t rows = terms / std::max<int64_t>(length, 1);
    const int64_t wanted = length < 1024 ? rows / 8 : terms >> (rows > 1 ? 13 : 14);
    return std::clamp<int64_t>(wanted, 1, length < 1024 ? 1 << 14 : 1 << 11);
  }
  // Each thread has a chunk. They grow longer as they grow many, sooner if terms cost no traffic.
  const int64_t most =
      is_shared ? std::max<int64_t>(terms >> 11, 32) : std::max<int64_t>(terms >> 8, 1 << 11);
  return terms < 256 ? 1 : std::min({terms >> 5, most, int64_t{1 << 15}});
}

bool spreads_chunks(int64_t points, int64_t, int64_t length, bool is_row, int64_t) {
  const int64_t team = std::clamp<int64_t>(length / 32, 8, cuda::kThreads);
  return points < (is_row ? kManyThreads / 2 / team : 2 * kManyThreads);
}

int64_t strips(int64_t rows, int64_t columns) {
  if (columns == 0) return std::max<int64_t>(rows, 1);
  const int64_t team = std::clamp<int64_t>(columns / 8, 1, cuda::kThreads);
  return std::clamp<int64_t>(divide_up(rows, 4), 1, kManyThreads / 2 / team);
}

int64_t levels(int64_t terms) {
  constexpr int kBlockBits = 5;
  // A level is worth its launch once a run may have over two blocks of items to add.
  int64_t count = 0;
  for (; terms > 2 << kBlockBits; terms >>= kBlockBits) ++count;
  return count;
}

int64_t bin_chunks(int64_t terms, int64_t elements, int64_t element_size) {
  if (elements <= 0 || elements > cuda::kBinBytes / element_size) return 0;
  // A chunk should take longer over its terms than over clearing and writing its elements.
  return std::clamp<int64_t>(terms / std::max<int64_t>(8 * elements, 1024), 1,
                             kManyThreads / cuda::kBinThreads);
}

namespace cuda {

int choose_version(const Nest& nest, std::initializer_list<Offer> offers, int64_t row_stride,
                   const Limits& limits) {
  Nest judged = nest;
  judged.largest_span = 0;  // Even a gather's offsets are 64-bit here.
  CostWeights weights = kWeights;
  // Few points leave the device idle unless each has a team, even one that gathers.
  if (nest.points() < kManyThreads / 2) weights.gathered_row = weights.row;
  if (nest.has_wide_teams && !nest.takes_rows && nest.points() < kManyThreads / 32)
    judged.takes_rows = nest.inner_length > nest.width;
  const int version = limits.allows_32bit ? judged.best(offers, row_stride, weights) : kScalar;
  if (version >= 0 && would_thrash(nest, offers)) return kScalar;
  return version == kScalar || plan_launch(nest, version, limits).points <= INT32_MAX ? version
                                                                                      : kScalar;
}

Launch plan_launch(const Nest& nest, int version, const Limits& limits) {
  Launch launch{.points = 1, .threads = kThreads};
  // Where a row happens to start must not decide which lane adds which term.
  const bool has_aligned_rows =
      nest.takes_rows ? nest.inner_length % nest.packet == 0 : nest.is_aligned;
  launch.is_spaced =
      version >= 0 ? nest.is_dense(version) && !(nest.is_aligned && nest.strides[version] <= 1)
                   : !has_aligned_rows;
  int order[kMaxLoops];
  nest.order(order);
  for (int i = 0; i < nest.axes; ++i) {
    const int axis = order[i];
    launch.divisors[axis] = launch.points;
    launch.sizes[axis] = divide_up(nest.extents[axis], axis == version ? nest.width : 1);
    launch.points *= launch.sizes[axis];
  }
  if (version == kRows) {
    const int64_t vectors = divide_up(nest.inner_length, nest.width);
    int team = 1;
    const int largest = std::min(kThreads, nest.largest_team);
    for (; team < largest && team < vectors; team *= 2, ++launch.team_bits) {
      const bool fills_sectors = team >= 8;
      const bool fills_device =
          nest.takes_rows ? !nest.has_wide_teams : launch.points * team >= kManyThreads;
      if (fills_sectors && fills_device && team * kIterationsOfRow >= vectors) break;
    }
    if (team > kSquad) launch.threads = team;
  }
  launch.blocks = grid_size(launch.points, launch.threads >> launch.team_bits, limits);
  return launch;
}

}  // namespace cuda
}  // namespace of
