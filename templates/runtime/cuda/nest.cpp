#include "runtime/cuda/nest.h"

#include <algorithm>

namespace of {
namespace {

// About as many threads as a large GPU runs at once.
constexpr int64_t kManyThreads = 1 << 18;
// Too few to hide the time of their loads.
constexpr int64_t kFewThreads = 1 << 16;

// Neighbouring threads follow the dense axis whatever the version, so strided lanes cost little.
constexpr CostWeights kWeights = {.strided = 0.7,
                                  .irregular = 0.9,
                                  .irregular_and_unaligned = 0.5,
                                  .ragged = 0.3,
                                  .row = 4,
                                  .gathered_row = 0.5,
                                  .scalar = 1,
                                  .points = 0.45,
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

// Loops take long, so a few points should each have a thread. No grid is few under a test's cap.
bool would_starve(const Nest& nest, const cuda::Limits& limits) {
  return nest.has_loop && nest.points() / nest.width < kFewThreads &&
         limits.max_blocks * cuda::kThreads >= kFewThreads;
}

// The threads that share each of so many points.
int team_size(const Nest& nest, int64_t points) {
  const int64_t vectors = divide_up(nest.inner_length, nest.width);
  int team = nest.smallest_team;
  for (; team < std::min(cuda::kThreads, nest.largest_team) && team < vectors; team *= 2) {
    const bool fills_sectors = team >= 8;
    // Of a short row, what a thread does once would outweigh a single vector.
    if (!fills_sectors && nest.takes_rows && !nest.has_wide_teams && 2 * team >= vectors) break;
    const bool fills_device =
        nest.takes_rows ? !nest.has_wide_teams : points * team >= kManyThreads;
    // Strips are few. A team that needs barriers anyway had better be large.
    const int iterations = nest.has_rooms && team > cuda::kSquad ? 2 : kIterationsOfRow;
    if (fills_sectors && fills_device && team * iterations >= vectors) break;
  }
  return team;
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
  // A sum over a whole batch of images shares its operands too, but among few points.
  const bool is_pairwise = is_shared && (terms < 1 << 15 || terms / 256 < length);
  const int64_t most =
      is_pairwise ? std::max<int64_t>(terms >> 11, 32) : std::max<int64_t>(terms >> 8, 1 << 11);
  return terms < 256 ? 1 : std::min({terms >> 5, most, int64_t{1 << 15}});
}

bool spreads_chunks(int64_t points, int64_t, int64_t length, bool is_row, int64_t) {
  const int64_t team = std::clamp<int64_t>(length / 32, 8, cuda::kThreads);
  return points < (is_row ? kManyThreads / 2 / team : 2 * kManyThreads);
}

int64_t strips(int64_t rows, int64_t columns) {
  if (columns == 0) return std::max<int64_t>(rows, 1);
  // Short rows have small teams, so it takes more strips to fill the device.
  const int64_t most = columns > 2048 ? kManyThreads / 2 / cuda::kThreads
                                      : std::min<int64_t>((1 << 22) / columns, 4096);
  return std::clamp<int64_t>(divide_up(rows, 4), 1, most);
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
  // Lanes share the index arithmetic of a loop, which makes up for rows that are not aligned.
  if (nest.has_loop) weights.points = 0.26;
  // With one load under way in each thread, the scalar version would leave memory idle.
  const auto has_full_lanes = [&](Offer offer) {
    return offer.version >= 0 && nest.extents[offer.version] >= 4 * nest.width;
  };
  if (std::all_of(offers.begin(), offers.end(), has_full_lanes)) weights.scalar = 0;
  // Few points leave the device idle unless each has a team, even one that gathers.
  if (nest.points() < kManyThreads / 2) weights.gathered_row = weights.row;
  if (nest.has_wide_teams && !nest.takes_rows && nest.points() < kManyThreads / 32)
    judged.takes_rows = nest.inner_length > nest.width;
  int version = limits.allows_32bit ? judged.best(offers, row_stride, weights) : kScalar;
  if (version >= 0 && (would_thrash(nest, offers) || would_starve(nest, limits))) {
    const auto is_plain = [](Offer offer) { return offer.version == kPoints; };
    version = std::any_of(offers.begin(), offers.end(), is_plain) ? kPoints : kScalar;
  }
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
    const int team = team_size(nest, launch.points);
    launch.team_bits = __builtin_ctz(team);
    // A block has room for the sums of only a few teams.
    launch.threads = team > kSquad ? team : nest.has_rooms ? kThreads / 2 : kThreads;
  }
  launch.blocks = grid_size(launch.points, launch.threads >> launch.team_bits, limits);
  return launch;
}

}  // namespace cuda
}  // namespace of
