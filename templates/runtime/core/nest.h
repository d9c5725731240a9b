// The loops of a stage as its launcher sees them, and the choice among its versions.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "runtime/core/views.h"

namespace of {

// A version is the axis that its lanes run along, or one of these.
constexpr int kScalar = -1;
constexpr int kRows = -2;
constexpr int kPoints = -3;

// Each back end defines the next two. See Note [The order of a sum] in opforge's loops/rfactor.py.
//
// The pieces to cut one point's `terms` into, whose inner loop has this length. `is_row` says that
// lanes run along that loop, and `is_shared` that other points read the same operands.
int64_t chunks(int64_t terms, int64_t length, bool is_row, bool is_shared);

// Whether the chunks should be points of their own. Each of a point's `passes` over its operands is
// then a launch. Results do not depend on the answer.
bool spreads_chunks(int64_t points, int64_t chunks, int64_t length, bool is_row, int64_t passes);

template <class Index>
OF_INLINE Index chunk_start(Index chunk, Index size, Index count) {
  const int64_t start = int64_t{chunk} * size;
  return start < count ? Index(start) : count;
}

// An axis of length 1 has no stride to run on with.
inline bool adjoins(int64_t outer_stride, int64_t inner_stride, int64_t length) {
  return length > 1 && outer_stride == length * inner_stride;
}

struct Offer {
  int version;
  // Whether all lanes step evenly through memory.
  bool is_regular;
};

// How a device values the versions. A version's score is the share of its lanes that have work,
// times the factors that apply.
struct CostWeights {
  double strided, irregular, irregular_and_unaligned;
  // For a dense axis of a few vectors, which are not aligned.
  double ragged;
  // For inner loops along a dense row, and for those that gather though an axis is dense.
  double row, gathered_row;
  // The score of the scalar version, times the number of lanes.
  double scalar;
  // That of a GPU's version with no lanes.
  double points;
  // Inner loops that are shorter than this are not worth running as lanes.
  int64_t short_row;
};

struct Nest {
  Nest(const Call& call, int axes, const int64_t* extents, int width, int64_t inner_length,
       int cost);

  // Takes the strides that are still unknown from a tensor. `moves` has, for each axis of the
  // stage, the tensor's axis that it moves along, or -1.
  template <DType kType, int kRank>
  void follow(const View<kType, kRank>& view, std::initializer_list<int> moves) {
    follow(view.address_bits(), size_of(kType), kRank, view.strides, moves.begin());
  }

  // The versions with lanes have 32-bit indices. None of those is larger than the sum of `terms`.
  template <class... Views>
  void narrow(std::initializer_list<int64_t> terms, const Views&... views) {
    is_narrow = fits(terms) && (views.footprint.is_narrow && ...);
    largest_span = std::max({int64_t{0}, views.footprint.span...});
  }

  int best(std::initializer_list<Offer> offers, int64_t row_stride,
           const CostWeights& weights) const;

  // The axes, from the one with the smallest stride.
  void order(int* axes_out) const;

  int64_t points() const;
  bool is_dense(int axis) const;

  const Call& call;
  int axes;
  // The lanes of a vector.
  int width;
  // Those of them that one instruction of a GPU moves.
  int packet = 1;
  int64_t extents[kMaxLoops];
  // In elements. Zero where no tensor has told.
  int64_t strides[kMaxLoops] = {};
  int64_t inner_length;
  // How often a point runs its inner loop.
  int64_t repeats = 1;
  // Roughly, the instructions of one iteration.
  int cost;
  // Set where the version decides how sums round. The number of points then has no say in that.
  std::optional<bool> takes_rows;
  // Whether a point has so much to do in turn that it should have all the threads it can use.
  bool has_wide_teams = false;
  // Whether each of a GPU's teams keeps sums in shared memory.
  bool has_rooms = false;
  // Limits on a GPU's teams, which a sweep relies on. They are powers of two.
  int smallest_team = 1, largest_team = 1 << 30;
  bool has_loop = false;
  bool is_narrow = false;
  // Among the tensors that the versions with lanes use.
  int64_t largest_span = 0;
  // Whether every row of the tensors followed starts where 16 bytes can be moved at once.
  bool is_aligned = true;

 private:
  static bool fits(std::initializer_list<int64_t> terms);
  void follow(uintptr_t address, int element_size, int rank, const int64_t* tensor_strides,
              const int* moves);
};

}  // namespace of
