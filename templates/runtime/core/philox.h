// Philox4x32-10. See Note [Random numbers] in opforge's ir/philox.py.
#pragma once

#include "runtime/core/call.h"

namespace of {

// Turns a counter into four random words. A `Word` holds 32 bits at its low end, for one counter or
// for each of a vector of them, and `times` gives the 64-bit product of those and a constant.
template <class Word, class Times>
OF_INLINE void philox_rounds(Word (&words)[4], Word key_low, Word key_high, Times times) {
#if defined(__CUDA_ARCH__)
#pragma unroll
#endif
  for (int round = 0; round < 10; ++round) {
    const auto left = times(words[0], 0xD2511F53u), right = times(words[2], 0xCD9E8D57u);
    words[0] = Word(right >> 32) ^ words[1] ^ key_low;
    words[1] = Word(right);
    words[2] = Word(left >> 32) ^ words[3] ^ key_high;
    words[3] = Word(left);
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
}

struct WideProduct {
  OF_INLINE uint64_t operator()(uint32_t a, uint32_t b) const { return uint64_t{a} * b; }
};

OF_INLINE int32_t philox(int64_t key, int64_t stream, int64_t position) {
  const int64_t block = position >> 2;
  uint32_t words[4] = {uint32_t(stream), uint32_t(stream >> 32), uint32_t(block),
                       uint32_t(block >> 32)};
  philox_rounds(words, uint32_t(key), uint32_t(key >> 32), WideProduct());
  const uint32_t even = position & 2 ? words[2] : words[0],
                 odd = position & 2 ? words[3] : words[1];
  return position & 1 ? odd : even;
}

}  // namespace of
