// SIMD values of any dtype, with one lane count throughout a kernel.
//
// A body mixes widths freely: an f32 kernel may count in i64 and ask for f64. at::vec
// gives each dtype its own lane count, so registers here are the compiler's vector types,
// and at::vec supplies the maths (vec_math.h, elementary.h) and the half types (half.h).
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/core/scalar.h"

// Repeats a statement for constant values of `i`. Unlike a loop, which g++ unrolls late,
// this lets it keep registers out of memory from the start, and compile several times faster.
#define OF_REPEAT(i, count, ...)                                                   \
  [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) { \
    ((__VA_ARGS__), ...);                                                          \
  }(std::make_integer_sequence<int, (count)>())

namespace of {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kRegisterBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

// The lanes of a kernel that computes in T. Two registers keep two chains of dependent
// instructions in flight; narrow types get one, since any wider value takes several.
template <class T>
constexpr int kLanes = (sizeof(T) >= 4 ? 2 : 1) * kRegisterBytes / sizeof(T);

template <int kBytes>
using Integer = std::conditional_t<
    kBytes == 1, int8_t,
    std::conditional_t<kBytes == 2, int16_t, std::conditional_t<kBytes == 4, int32_t, int64_t>>>;

template <class U, int kCount>
using Register [[gnu::vector_size(kCount * sizeof(U))]] = U;

template <class U, class T = U>
struct Vec;

template <class U, class T>
struct Lane<Vec<U, T>> {
  using type = U;
};

// Lanes of U in a kernel that computes in T. A bool lane is a mask as wide as T.
template <class U, class T>
struct Vec {
  static constexpr bool kIsMask = std::is_same_v<U, bool>;
  using Element = std::conditional_t<kIsMask, Integer<sizeof(T)>, U>;
  using Bits = Vec<Integer<sizeof(Element)>, T>;
  using Mask = Vec<bool, T>;
  static constexpr int kWidth = std::min<int>(kLanes<T>, kRegisterBytes / sizeof(Element));
  static constexpr int kParts = kLanes<T> / kWidth;
  using Part = Register<Element, kWidth>;

  Part parts[kParts];

  Vec() = default;

  // The default copy is a block move, which g++ does in 16-byte pieces through the stack.
  OF_INLINE Vec(const Vec& other) { *this = other; }
  OF_INLINE Vec& operator=(const Vec& other) {
    OF_REPEAT(i, kParts, parts[i] = other.parts[i]);
    return *this;
  }

  OF_INLINE Vec(U value) {
    // Subtracting zero spreads a scalar, and keeps the sign of -0.0.
    OF_REPEAT(i, kParts, parts[i] = Element(kIsMask ? -value : value) - Part{});
  }

  OF_INLINE static Vec load(const void* source) {
    Vec v;
    OF_REPEAT(i, kParts,
              std::memcpy(&v.parts[i], static_cast<const char*>(source) + i * sizeof(Part),
                          sizeof(Part)));
    return v;
  }

  OF_INLINE void store(void* target) const {
    OF_REPEAT(i, kParts,
              std::memcpy(static_cast<char*>(target) + i * sizeof(Part), &parts[i], sizeof(Part)));
  }

  Element operator[](int lane) const { return parts[lane / kWidth][lane % kWidth]; }

  // The same bits as lanes of another type of the same width.
  template <class To>
  OF_INLINE Vec<To, T> as() const {
    Vec<To, T> v;
    OF_REPEAT(i, kParts, v.parts[i] = reinterpret_cast<typename Vec<To, T>::Part>(parts[i]));
    return v;
  }

  // Each lane converted as C++ would. Compilers vectorise only a step of one width.
  template <class To>
  OF_INLINE Vec<To, T> convert() const {
    if constexpr (std::is_same_v<To, U>) {
      return *this;
    } else if constexpr (sizeof(To) > 2 * sizeof(U) || (kIsFloat<To> && sizeof(U) < 4)) {
      return convert<Integer<2 * sizeof(U)>>().template convert<To>();
    } else if constexpr (kIsFloat<U> && sizeof(To) < 4) {
      return convert<int32_t>().template convert<To>();
    } else if constexpr (2 * sizeof(To) < sizeof(U)) {
      return convert<Integer<sizeof(U) / 2>>().template convert<To>();
    } else {
      constexpr int kStep = std::max(kWidth, Vec<To, T>::kWidth);
      Vec<To, T> v;
      const auto step = [&](int i) __attribute__((always_inline)) {
        Register<U, kStep> from;
        std::memcpy(&from, &parts[i * kStep / kWidth], sizeof from);
        const auto to = __builtin_convertvector(from, Register<To, kStep>);
        std::memcpy(&v.parts[i * kStep / v.kWidth], &to, sizeof to);
      };
      OF_REPEAT(i, kLanes<T> / kStep, step(i));
      return v;
    }
  }

#define OF_OPERATOR(op)                                          \
  OF_INLINE friend Vec operator op(Vec a, Vec b) {               \
    OF_REPEAT(i, kParts, a.parts[i] = a.parts[i] op b.parts[i]); \
    return a;                                                    \
  }
#define OF_COMPARISON(op)                                                                      \
  OF_INLINE friend Mask operator op(Vec a, Vec b) {                                            \
    Bits holds;                                                                                \
    OF_REPEAT(i, kParts,                                                                       \
              holds.parts[i] = kIsMask ? b.parts[i] op a.parts[i] : a.parts[i] op b.parts[i]); \
    return holds.template convert<Integer<sizeof(T)>>().template as<bool>();                   \
  }

  OF_OPERATOR(+);
  OF_OPERATOR(-);
  OF_OPERATOR(*);
  OF_OPERATOR(/);
  OF_OPERATOR(&);
  OF_OPERATOR(|);
  OF_OPERATOR(^);
  OF_OPERATOR(<<);
  OF_OPERATOR(>>);
  // A true mask is -1, which is why masks compare with their operands swapped.
  OF_COMPARISON(==);
  OF_COMPARISON(!=);
  OF_COMPARISON(<);
  OF_COMPARISON(<=);
  OF_COMPARISON(>);
  OF_COMPARISON(>=);
#undef OF_OPERATOR
#undef OF_COMPARISON

  OF_INLINE friend Vec operator-(Vec a) {
    OF_REPEAT(i, kParts, a.parts[i] = -a.parts[i]);
    return a;
  }

  OF_INLINE friend Vec operator~(Vec a) {
    OF_REPEAT(i, kParts, a.parts[i] = ~a.parts[i]);
    return a;
  }
};

template <class U, class T>
OF_INLINE Vec<U, T> where(Vec<bool, T> mask, Vec<U, T> a, Vec<U, T> b) {
  using Bits = Integer<sizeof(typename Vec<U, T>::Element)>;
  const auto wide = mask.template as<Integer<sizeof(T)>>().template convert<Bits>();
  OF_REPEAT(i, (Vec<U, T>::kParts), a.parts[i] = wide.parts[i] < 0 ? a.parts[i] : b.parts[i]);
  return a;
}

template <class T>
OF_INLINE bool any(Vec<bool, T> mask) {
  auto joined = mask.parts[0];
  OF_REPEAT(i, (Vec<bool, T>::kParts), joined |= mask.parts[i]);
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_test_epi32_mask(__m512i(joined), __m512i(joined));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_movemask_epi8(__m256i(joined));
#else
  const auto halves = reinterpret_cast<Register<int64_t, 2>>(joined);
  return halves[0] | halves[1];
#endif
}

// Lane i takes the value of lane i ^ kFlipped.
template <int kFlipped, class U, class T>
OF_INLINE Vec<U, T> swapped(Vec<U, T> x) {
  constexpr int kWidth = Vec<U, T>::kWidth;
  const auto within = []<int... i>(auto part, std::integer_sequence<int, i...>)
                          __attribute__((always_inline)) {
                            return __builtin_shufflevector(part, part, (i ^ kFlipped % kWidth)...);
                          };
  Vec<U, T> v;
  OF_REPEAT(i, (Vec<U, T>::kParts),
            v.parts[i] =
                within(x.parts[i ^ kFlipped / kWidth], std::make_integer_sequence<int, kWidth>()));
  return v;
}

// A mask with one bit for each lane.
template <class T>
OF_INLINE uint32_t lane_bits(Vec<bool, T> mask) {
  const auto of_part = [](auto part) __attribute__((always_inline)) -> uint32_t {
#if defined(CPU_CAPABILITY_AVX512)
    return sizeof(T) == 4 ? _mm512_movepi32_mask(__m512i(part))
                          : _mm512_movepi64_mask(__m512i(part));
#elif defined(CPU_CAPABILITY_AVX2)
    return sizeof(T) == 4 ? _mm256_movemask_ps(__m256(part)) : _mm256_movemask_pd(__m256d(part));
#else
    uint32_t bits = 0;
    for (int i = 0; i < Vec<bool, T>::kWidth; ++i) bits |= (part[i] & 1) << i;
    return bits;
#endif
  };
  static_assert(sizeof(T) >= 4 && Vec<bool, T>::kParts == 2);
  return of_part(mask.parts[0]) | of_part(mask.parts[1]) << mask.kWidth;
}

// The lanes of two registers that `picks` names, counting on from the first into the second.
template <class Part, class Picks>
OF_INLINE Part permute(Part low, Part high, Picks picks) {
  constexpr int kWidth = sizeof(Part) / sizeof(low[0]);
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (kWidth == 8) {
    const auto from = [&](Part part) {
      return _mm256_permutevar8x32_ps(__m256(part), __m256i(picks));
    };
    return Part(_mm256_blendv_ps(from(low), from(high), __m256(picks << 28)));
  }
#endif
#if defined(__clang__)
  Part picked;
  for (int i = 0; i < kWidth; ++i)
    picked[i] = (picks[i] & kWidth ? high : low)[picks[i] & (kWidth - 1)];
  return picked;
#else
  return __builtin_shuffle(low, high, picks);
#endif
}

// Applies a function of single numbers, for what has no vector instruction.
template <class U, class T, class Function, class... Rest>
OF_INLINE Vec<U, T> each_lane(Function function, Vec<U, T> first, Rest... rest) {
  constexpr int kWidth = Vec<U, T>::kWidth;
  const auto apply = [&](int part, int lane) __attribute__((always_inline)) {
    first.parts[part][lane] = function(first.parts[part][lane], rest.parts[part][lane]...);
  };
  OF_REPEAT(i, kLanes<T>, apply(i / kWidth, i % kWidth));
  return first;
}

template <class To, class U, class T>
OF_INLINE Vec<To, T> bitcast(Vec<U, T> x) {
  return x.template as<To>();
}

template <class To, class U, class T>
OF_INLINE Vec<To, T> cast(Vec<U, T> x) {
  if constexpr (std::is_same_v<U, bool>) {
    return where(x, Vec<To, T>(1), Vec<To, T>(0));
  } else if constexpr (kIsFloat<U> && !kIsFloat<To>) {
    const auto low = x <= U(kLowest<To>), high = x >= U(kHighest<To>);
    const auto inside = where(low | high | (x != x), Vec<U, T>(0), x).template convert<To>();
    return where(low, Vec<To, T>(kLowest<To>), where(high, Vec<To, T>(kHighest<To>), inside));
  } else {
    return x.template convert<To>();
  }
}

}  // namespace of
