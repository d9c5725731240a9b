// Plays every CUDA thread of a launch on the host, with the arithmetic that the kernels use.
#include <algorithm>
#include <vector>

#include "runtime/cuda/nest.h"

using namespace of;

namespace {

struct Tile {
  static constexpr int kPacket = 4, kLanes = 8;
};

constexpr int kAxes = 3;
const Call kCall{.op = "test"};

Nest nest_of(const int64_t* extents, const int64_t* strides, int64_t row, bool is_aligned) {
  Nest nest(kCall, kAxes, extents, Tile::kLanes, row, 1);
  std::copy_n(strides, kAxes, nest.strides);
  nest.is_narrow = true;
  nest.is_aligned = is_aligned;
  return nest;
}

template <class Iterations, class Visit>
void each_lane(Iterations iterations, Visit visit) {
  for (const auto lanes : iterations) {
    for (int lane = 0; lane < Tile::kLanes; ++lane) {
      if (lanes.has(lane)) visit(lanes.index(lanes.first, lane));
    }
  }
}

template <int kVersion>
void play(const Nest& nest, const cuda::Launch& launch, std::vector<int>& visits) {
  const cuda::Mapping<kAxes, Tile, kVersion> mapping(nest, launch);
  const int64_t row = nest.inner_length;
  const auto at_point = [&](auto point, int rank) {
    int64_t at[kAxes];
    for (int axis = 0; axis < kAxes; ++axis) at[axis] = mapping.place(point, axis);
    const auto visit = [&](int64_t inner) {
      for (int axis = 0; axis < kAxes; ++axis) nest.call.require(at[axis] < nest.extents[axis], "");
      ++visits.at(((at[0] * nest.extents[1] + at[1]) * nest.extents[2] + at[2]) * row + inner);
    };
    if constexpr (kVersion == kRows)
      each_lane(mapping.row(0, int(row), rank), visit);
    else if constexpr (kVersion == kScalar)
      visit(0);
    else
      each_lane(mapping.along(point), [&](int64_t index) { at[kVersion] = index, visit(0); });
  };
  for (unsigned block = 0; block < launch.blocks; ++block) {
    for (int thread = 0; thread < launch.threads; ++thread)
      mapping.for_each(block, launch.blocks, thread, launch.threads, at_point);
  }
}

template <class Indexer>
void play_copy(const cuda::Geometry& geometry, const cuda::Limits& limits, const char* base,
               int64_t* sources) {
  const Indexer indexer(geometry);
  const int64_t threads = cuda::grid_size(geometry.points, cuda::kThreads, limits) * cuda::kThreads;
  for (int64_t thread = 0; thread < threads; ++thread) {
    for (int64_t point = thread; point < geometry.points; point += threads) {
      const auto place = indexer.locate(point);
      const auto offset = [&](int operand, int lane) {
        return (geometry.data[operand] - base) / 4 + place.offsets[operand] +
               lane * indexer.step(operand);
      };
      for (int lane = 0; lane < place.count; ++lane)
        sources[offset(1, lane)] += 1 + offset(0, lane);
    }
  }
}

}  // namespace

// The number of elements that were not visited exactly once, or -1 if a visit strayed.
extern "C" int64_t stage_misses(const int64_t* extents, const int64_t* strides, int64_t row,
                                bool is_aligned, int version, int64_t max_blocks) try {
  const Nest nest = nest_of(extents, strides, row, is_aligned);
  const cuda::Launch launch = cuda::plan_launch(nest, version, {max_blocks});
  std::vector<int> visits(nest.points() * row);
  constexpr decltype(&play<0>) kPlays[] = {play<kRows>, play<kScalar>, play<0>, play<1>, play<2>};
  kPlays[version - kRows](nest, launch, visits);
  return visits.size() - std::count(visits.begin(), visits.end(), 1);
} catch (const std::exception&) {
  return -1;
}

// Gives the version, the blocks, the points, and the last point's place along each axis.
extern "C" void stage_launch(const int64_t* extents, const int64_t* strides, int64_t* out) {
  const Nest nest = nest_of(extents, strides, 1, true);
  const int version = cuda::choose_version(nest, {{2, true}}, 1, {});
  const cuda::Launch launch = cuda::plan_launch(nest, version, {});
  out[0] = version, out[1] = launch.blocks, out[2] = launch.points;
  for (int axis = 0; axis < kAxes; ++axis) {
    out[3 + axis] =
        version == kScalar
            ? cuda::Mapping<kAxes, Tile, kScalar>(nest, launch).place(launch.points - 1, axis)
            : cuda::Mapping<kAxes, Tile, 2>(nest, launch).place(launch.points - 1, axis);
  }
}

extern "C" int64_t quotient(int64_t number, int64_t divisor) {
  return cuda::Divider<uint32_t>(divisor).divide(number);
}

// Plays a pointwise copy of f32. Adds to each result's entry one more than its input's offset.
extern "C" void copy_sources(int rank, const int64_t* sizes, const int64_t* input_strides,
                             const int64_t* result_strides, int64_t max_blocks, bool allows_32bit,
                             int64_t* sources) {
  alignas(16) static char base[16];
  const Argument input{.data = base, .rank = rank, .sizes = sizes, .strides = input_strides};
  const Argument result{.data = base, .rank = rank, .sizes = sizes, .strides = result_strides};
  const int position = 0;
  const cuda::Limits limits{max_blocks, allows_32bit};
  const Iteration iteration({.arguments = &input, .results = &result}, &position, 1, 1);
  cuda::for_each_geometry(iteration, 4, 4, limits, [&](const cuda::Geometry& geometry) {
    if (geometry.is_flat)
      play_copy<cuda::FlatIndexer<2, 4>>(geometry, limits, base, sources);
    else if (!geometry.fits_32bit)
      play_copy<cuda::NestedIndexer<uint64_t, 2, 1>>(geometry, limits, base, sources);
    else if (geometry.width > 1)
      play_copy<cuda::NestedIndexer<uint32_t, 2, 4>>(geometry, limits, base, sources);
    else
      play_copy<cuda::NestedIndexer<uint32_t, 2, 1>>(geometry, limits, base, sources);
  });
}
