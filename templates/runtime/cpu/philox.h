// Philox on vectors. Each word has a 64-bit lane, so that one instruction gives its product.
#pragma once

#include "runtime/core/philox.h"
#include "runtime/cpu/vec.h"

namespace of {
namespace philox_vectors {

constexpr int kBlocks = kRegisterBytes / 8;
using Words = Register<uint64_t, kBlocks>;
using Positions = Register<int64_t, kBlocks>;

OF_INLINE Words times(Words a, uint32_t b) {
#if defined(CPU_CAPABILITY_AVX512)
  return Words(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
#elif defined(CPU_CAPABILITY_AVX2)
  return Words(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
#elif defined(__x86_64__)
  return Words(_mm_mul_epu32(__m128i(a), _mm_set1_epi64x(b)));
#else
  return (a & 0xffffffff) * b;
#endif
}

// A block for each lane: its first two words in `low`, and the others in `high`.
OF_INLINE void blocks(Words key, Words stream, Words block, Words& low, Words& high) {
  Words words[4] = {stream, stream >> 32, block, block >> 32};
  philox_rounds(words, key, key >> 32, [](Words a, uint32_t b) { return times(a, b); });
  low = (words[0] & 0xffffffff) | words[1] << 32;
  high = (words[2] & 0xffffffff) | words[3] << 32;
}

// The words of consecutive blocks, in order: `count` of them, and up to a register's blocks more.
[[gnu::noinline]] inline void run(int64_t key, int64_t stream, int64_t first, int count,
                                  int32_t* words) {
  const auto fill = [&]<int... i>(std::integer_sequence<int, i...>) {
    for (int done = 0; done < count; done += 4 * kBlocks) {
      const Positions block = (Positions{4 * i...} + add<int64_t>(first, done)) >> 2;
      Words low, high;
      blocks(Words{} + uint64_t(key), Words{} + uint64_t(stream), Words(block), low, high);
      const Words ordered[] = {
          __builtin_shufflevector(low, high, (i / 2 + i % 2 * kBlocks)...),
          __builtin_shufflevector(low, high, ((i + kBlocks) / 2 + i % 2 * kBlocks)...)};
      std::memcpy(words + done, ordered, sizeof ordered);
    }
  };
  fill(std::make_integer_sequence<int, kBlocks>());
}

// A word from a block of its own for each lane.
[[gnu::noinline]] inline void scattered(const Positions* keys, const Positions* streams,
                                        const Positions* positions, int parts, int32_t* words) {
  for (int part = 0; part < parts; ++part) {
    const Positions at = positions[part];
    Words low, high;
    blocks(Words(keys[part]), Words(streams[part]), Words(at >> 2), low, high);
    const Words word = ((at & 2) != 0 ? high : low) >> Words((at & 1) << 5);
    const auto narrow = __builtin_convertvector(word, Register<int32_t, kBlocks>);
    std::memcpy(words + part * kBlocks, &narrow, sizeof narrow);
  }
}

}  // namespace philox_vectors

// Lanes at consecutive positions of one stream take a quarter of the work.
template <class T>
OF_INLINE Vec<int32_t, T> philox(Vec<int64_t, T> key, Vec<int64_t, T> stream,
                                 Vec<int64_t, T> position) {
  using namespace philox_vectors;
  constexpr int kParts = Vec<int64_t, T>::kParts;
  Positions steps, strays = {};
  OF_REPEAT(i, kBlocks, steps[i] = i);
  OF_REPEAT(i, kParts,
            strays |= (key.parts[i] ^ key[0]) | (stream.parts[i] ^ stream[0]) |
                      ((position.parts[i] - steps - i * kBlocks) ^ position[0]));
  Vec<bool, int64_t> is_stray(false);
  is_stray.parts[0] = strays != 0;
  int32_t words[kLanes<T> + 4 * kBlocks];
  if (any(is_stray)) {
    Positions given[3][kParts];
    key.store(given[0]), stream.store(given[1]), position.store(given[2]);
    scattered(given[0], given[1], given[2], kParts, words);
    return Vec<int32_t, T>::load(words);
  }
  const int skipped = position[0] & 3;
  run(key[0], stream[0], position[0] - skipped, skipped + kLanes<T>, words);
  return Vec<int32_t, T>::load(words + skipped);
}

}  // namespace of
