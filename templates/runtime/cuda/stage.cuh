// The kernel around a stage's body on CUDA.
#pragma once

#include <algorithm>
#include <utility>

#include "runtime/core/inverse.h"
#include "runtime/cuda/alarm.h"
#include "runtime/cuda/atomics.cuh"
#include "runtime/cuda/bins.cuh"
#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/kept.cuh"
#include "runtime/cuda/lanes.cuh"
#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/sequences.cuh"
#include "runtime/cuda/speculation.cuh"
#include "runtime/cuda/tiles.cuh"
#include "runtime/cuda/turns.cuh"

namespace of {

// Where in a block's shared memory its teams keep a row of a matrix each.
struct Room {
  // In bytes: the first team's row, and the distance to the next. Zero if they do not fit.
  int start, pitch;
  int32_t length;
};

// What a body knows about the point that it computes.
template <int kAxes, class T, int kVersion>
struct Point {
  using Mapping = cuda::Mapping<kAxes, T, kVersion>;

  const Mapping& mapping;
  typename Mapping::Number number;
  int rank;
  cuda::Reporter& reporter;

  __device__ __forceinline__ auto operator[](int axis) const { return mapping.place(number, axis); }

  // This thread's share of the stage's own axis, or of an inner loop.
  __device__ __forceinline__ auto lanes() const { return mapping.along(number); }
  template <class Bound>
  __device__ __forceinline__ auto lanes(Bound start, Bound stop) const {
    return mapping.row(start, stop, rank);
  }

  __device__ __forceinline__ bool leads(bool condition) const { return condition && rank == 0; }

  __device__ __forceinline__ bool keeps(bool failed) const {
    return failed && reporter.keeps_target;
  }

  // Stands in for a matrix of which the point uses only its own row, and each element in one
  // thread. The row starts with no values.
  template <DType kType>
  __device__ __forceinline__ auto borrow(const View<kType, 2>& matrix, Room room) const {
    extern __shared__ uint4 rooms[];
    const int place = room.start + (threadIdx.x >> mapping.team_bits()) * room.pitch;
    auto* near = reinterpret_cast<Stored<kType>*>(rooms + place / sizeof(uint4));
    View<kType, 2, false> row;
    row.data = room.pitch ? near : matrix.data + (*this)[0] * matrix.strides[0];
    row.strides[0] = 0, row.strides[1] = 1;
    return row;
  }

  template <DType kType>
  __device__ __forceinline__ void give_back(const View<kType, 2>& matrix, Room room) const {
    const auto row = borrow(matrix, room);
    for (const auto own : lanes(0, room.pitch ? room.length : 0)) {
      const auto elements = ramp(own.first, 1);
      store(matrix, own, true, load(row, own, true, 0, elements), (*this)[0], elements);
    }
  }

  // The threads of the team, which has a squad at most.
  __device__ __forceinline__ unsigned peers() const {
    const int team = 1 << mapping.team_bits();
    return ~0u >> (cuda::kSquad - team) << (threadIdx.x % cuda::kSquad & -team);
  }

  // Every thread of the team must call this. Each then sees what the others have stored.
  __device__ __forceinline__ void barrier() const {
    if (1 << mapping.team_bits() > cuda::kSquad)
      __syncthreads();
    else
      cuda::sync_peers(peers());
  }

  // Every thread of the team must call this, and each gets the result.
  template <class Combine, class U>
  __device__ __forceinline__ U across(Combine combine, const Vec<U, T>& lanes) const {
    U value = lanes[0];
#pragma unroll
    for (int lane = 1; lane < T::kLanes; ++lane) value = combine(value, lanes[lane]);
    const int team = 1 << mapping.team_bits();
    if constexpr (std::is_same_v<U, bool>) {
      const bool decides = combine(true, false);
      if (team > cuda::kSquad) return bool(__syncthreads_or(value == decides)) == decides;
    }
    const auto meet = [&](unsigned peers, int distance) {
      // In one order for both partners, since max and min keep the first of equals.
      const U other = U(cuda::partners_value(peers, +value, distance));
      value = rank & distance ? combine(other, value) : combine(value, other);
    };
    if (team < cuda::kSquad) {
#pragma unroll 1
      for (int distance = 1; distance < team; distance *= 2) meet(peers(), distance);
    } else {
#pragma unroll
      for (int distance = 1; distance < cuda::kSquad; distance *= 2) meet(~0u, distance);
    }
    if (team <= cuda::kSquad) return value;
    __shared__ U of_squads[cuda::kThreads / cuda::kSquad];
    if (rank % cuda::kSquad == 0) of_squads[rank / cuda::kSquad] = value;
    __syncthreads();
    value = of_squads[0];
#pragma unroll
    for (int squad = 1; squad < cuda::kThreads / cuda::kSquad; ++squad)
      if (squad * cuda::kSquad < team) value = combine(value, of_squads[squad]);
    __syncthreads();
    return value;
  }

  // Runs `body(chain)` without guards, and again with them if the point has stored a NaN.
  template <class Body>
  __device__ __forceinline__ void speculate(Body body) const {
    Chain</*kIsGuarded=*/false> plain;
    body(plain);
    bool has_nan = plain.has_nan();
    if constexpr (kVersion == kRows) {
      has_nan = 1 << mapping.team_bits() > cuda::kSquad
                    ? __syncthreads_or(has_nan)
                    : across(Sum(), each_lane<int, T>([&](int) { return has_nan; }));
    }
    if (Chain</*kIsGuarded=*/true> guarded; __builtin_expect(has_nan, 0)) body(guarded);
  }

  // Records a failure and returns. The body skips what depends on the check.
  template <class Holds, class... Values>
  __device__ __forceinline__ void require(const Holds& holds, const char* message,
                                          const Values&... values) const {
    bool all = true;
#pragma unroll
    for (int lane = 0; lane < T::kLanes; ++lane) all &= lane_of(holds, lane);
    if (all) return;
    Shown shown[sizeof...(Values) + 1];
#pragma unroll
    for (int lane = T::kLanes - 1; lane >= 0; --lane) {
      [[maybe_unused]] int at = 0;
      if (!lane_of(holds, lane)) ((shown[at++] = Shown(lane_of(values, lane))), ...);
    }
    reporter.template report<sizeof...(Values)>(message, shown);
  }
};

namespace cuda {

template <int kWanted>
constexpr int kResidentBlocks = std::min(kWanted, kResidentThreads / kThreads);

template <class Point, int kBlocks, class Body>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kBlocks>)
    stage_kernel(const typename Point::Mapping mapping, Reporter reporter, const Body of_batch) {
  const Body body = of_batch;
  await_turn();
  mapping.for_each(blockIdx.x, gridDim.x, threadIdx.x, blockDim.x,
                   [&](auto number, int rank) { body(Point{mapping, number, rank, reporter}); });
}

}  // namespace cuda

template <int kAxes, class T>
class Stage : public Nest {
 public:
  Stage(const Call& call, std::array<int64_t, kAxes> extents, int64_t inner_length, bool can_fail)
      : Nest(call, kAxes, extents.data(), T::kLanes, inner_length, /*cost=*/1),
        can_fail_(can_fail) {
    packet = T::kPacket;
    has_loop = T::kHasLoop;
    smallest_team = kHasSquads<T> ? cuda::kSquad : 1;
  }

  int choose(std::initializer_list<Offer> offers, int64_t row_stride) const {
    return cuda::choose_version(*this, offers, row_stride, limits_);
  }

  template <int kVersion, int kKeptRows = 0, class Body>
  void run(const Body& body) const {
    if (points() == 0) return;
    using Own = Point<kAxes, T, kVersion>;
    const cuda::Launch launch = cuda::plan_launch(*this, kVersion, limits_);
    constexpr int kBlocks = kKeptRows             ? blocks_keeping(kKeptRows)
                            : kVersion == kScalar ? std::min(T::kBlocks, T::kHasLoop ? 2 : 4)
                                                  : T::kBlocks;
    cuda::launch(call, cuda::stage_kernel<Own, kBlocks, Body>,
                 {launch.blocks, launch.threads, size_t(reserved_)},
                 typename Own::Mapping(*this, launch), reporter(), body);
  }

  // For a body that takes several points along an axis at once, and so needs more registers.
  struct Jam {
    int axis, points;
  };
  template <int kVersion, class Body>
  void run(const Body& body, Jam jam) const {
    if (points() == 0) return;
    using Own = Point<kAxes, T, kVersion>;
    Nest tiles = *this;
    tiles.extents[jam.axis] = divide_up(extents[jam.axis], jam.points);
    const cuda::Launch launch = cuda::plan_launch(tiles, kVersion, limits_);
    cuda::launch(call, cuda::stage_kernel<Own, /*kBlocks=*/2, Body>,
                 {launch.blocks, launch.threads}, typename Own::Mapping(tiles, launch), reporter(),
                 body);
  }

  // Two blocks on each multiprocessor of a large GPU, or all the blocks that are allowed.
  bool is_filled_by(int64_t threads) const {
    return threads >= std::min<int64_t>(limits_.max_blocks, 256) * cuda::kThreads;
  }

  // Whether one instruction can move any packet along an axis that starts at a multiple of its
  // length.
  template <DType kType, int kRank>
  bool is_packed(const View<kType, kRank>& view, int axis) const {
    using Packet = cuda::Packet<kType, T>;
    bool holds = view.address_bits() % Packet::kBytes == 0;
    for (int each = 0; each < kRank; ++each)
      holds &= each == axis ? view.strides[each] == 1 : view.strides[each] % Packet::kLanes == 0;
    return holds;
  }

  // Whether lanes along the stage's axis `along` come in whole packets of a tensor's `axis`.
  template <DType kType, int kRank>
  bool has_packets(const View<kType, kRank>& view, int axis, int along) const {
    const bool is_spaced = !is_aligned || strides[along] > 1;
    return !is_spaced && extents[along] % T::kPacket == 0 && is_packed(view, axis);
  }

  // For the version with rows, and a dense matrix that has a row for each point.
  template <DType kType>
  Room reserve(const View<kType, 2>& matrix) {
    if (points() == 0) return {};
    const cuda::Launch launch = cuda::plan_launch(*this, kRows, limits_);
    const int64_t length = matrix.footprint.span / points();
    const int64_t pitch = divide_up(length * size_of(kType), sizeof(uint4)) * sizeof(uint4);
    const int64_t end = reserved_ + pitch * (launch.threads >> launch.team_bits);
    if (end > kRoomBytes) return {};
    return {std::exchange(reserved_, end), int(pitch), int32_t(length)};
  }

  // For a stage that cannot tell which elements its faults affect.
  void spoil_on_fault() { alarm_ = cuda::alarm_of(call); }

  // An atomic moves one element, so it is neighbouring threads that should have neighbours.
  void space_lanes() { is_aligned = false; }

  // Combines the term of each point into `bins`. See `cuda::BinLayout`.
  template <DType kType, class Combine, class Body>
  void bin(const View<kType, 3>& bins, Combine combine, const Body& body) {
    using Own = Point<kAxes, T, kScalar>;
    const cuda::BinLayout layout(bins, points());
    // The first axis then goes outside, so that the points of a row are consecutive.
    if (layout.rows > 1) strides[0] = 0;
    const cuda::Launch launch = cuda::plan_launch(*this, kScalar, limits_);
    const size_t bytes = layout.squads * layout.elements * sizeof(Loaded<kType>);
    const unsigned blocks = cuda::grid_size(layout.rows * layout.chunks, 1, limits_);
    cuda::launch(call, cuda::bin_kernel<Own, kType, Combine, Body>,
                 {blocks, layout.squads * cuda::kSquad, bytes},
                 typename Own::Mapping(*this, launch), reporter(), bins, layout, combine, body);
  }

  // Applies the store of each point, in order along the ordered axes.
  template <DType kType, bool kIsSum, class Body>
  void take_turns(const Body& body) const {
    if (points() == 0) return;
    using Own = Point<kAxes, T, kScalar>;
    int64_t terms = 1;
    for (int axis = kAxes - ordered_axes; axis < kAxes; ++axis) terms *= extents[axis];
    const cuda::Turns turns(points(), terms);
    const unsigned blocks = cuda::grid_size(divide_up(points(), turns.run), 1, limits_);
    const size_t bytes = cuda::Queue<kType>::kBytesOfThread * turns.threads;
    cuda::launch(call, cuda::turn_kernel<Own, kType, kIsSum, Body>, {blocks, turns.threads, bytes},
                 typename Own::Mapping(*this, cuda::plan_launch(*this, kScalar, limits_)),
                 reporter(), turns.run, body);
  }

  // Whether a point that fails must leave the result's values as they are.
  bool keeps_target = false;
  // So many of the last axes make a row, whose points may store into one element.
  int ordered_axes = 0;

 private:
  cuda::Reporter reporter() const {
    return {can_fail_ ? cuda::fault_record(call) : nullptr, call.op, alarm_, keeps_target};
  }

  // What a block gets without asking, less the room for its teams' totals.
  static constexpr int kRoomBytes = 47 * 1024;

  int reserved_ = 0;
  Alarm alarm_;
  const bool can_fail_;
  const cuda::Limits limits_ = cuda::Limits::current();
};

template <DType kType, int kRank>
void clear(const Call& call, const View<kType, kRank>& scratch) {
  if (scratch.footprint.span == 0) return;
  cudaMemsetAsync(scratch.data, 0,
                  (call.batch - 1) * scratch.batch_bytes + scratch.footprint.span * size_of(kType),
                  static_cast<cudaStream_t>(call.stream));
  cuda::check_launch(call.op);
}

}  // namespace of
