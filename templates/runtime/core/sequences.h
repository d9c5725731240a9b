// What an iteration of a scan does to a value. See opforge's loops/updates.py.
#pragma once

#include "runtime/core/views.h"

namespace of {

// The ways in which a scan combines two values, besides those of reductions.
#define OF_WAY(Name, ...)                                     \
  struct Name {                                               \
    template <class V>                                        \
    OF_INLINE V operator()(V a, [[maybe_unused]] V b) const { \
      return __VA_ARGS__;                                     \
    }                                                         \
  }
OF_WAY(Keep, a);
OF_WAY(LogAddExp, of::logaddexp(a, b));
OF_WAY(BitAnd, V(a& b));
OF_WAY(BitOr, V(a | b));
OF_WAY(BitXor, V(a ^ b));
#undef OF_WAY

// A product of many scales may overflow. Zero then stays zero, as it does in order.
template <class V>
OF_INLINE V scaled(V scale, V value) {
  if constexpr (kIsFloat<LaneOf<V>>)
    return where(value == constant<V>(0), value, scale * value);
  else
    return multiply(scale, value);
}

// In place of the scale or the reset of an update that has none.
struct Absent {
  OF_INLINE Absent operator[](int) const { return {}; }
};

template <class Part>
constexpr bool kIsPresent = !std::is_same_v<Part, Absent>;

template <class Way, class V, class Scale, class Resets>
struct Update {
  V term;
  Scale scale;
  Resets resets;

  // One that changes nothing.
  OF_INLINE static Update idle(LaneOf<V> identity) {
    Update made{V(identity), Scale(), Resets()};
    if constexpr (kIsPresent<Scale>) made.scale = constant<V>(1);
    if constexpr (kIsPresent<Resets>) made.resets = Resets(false);
    return made;
  }

  OF_INLINE V operator()(V old) const {
    if constexpr (kIsPresent<Scale>) old = scaled(scale, old);
    if constexpr (kIsPresent<Resets>)
      return where(resets, term, Way()(old, term));
    else
      return Way()(old, term);
  }

  OF_INLINE Update after(Update earlier) const {
    earlier.term = (*this)(earlier.term);
    if constexpr (kIsPresent<Scale>) earlier.scale = scaled(scale, earlier.scale);
    if constexpr (kIsPresent<Resets>) earlier.resets = earlier.resets | resets;
    return earlier;
  }

  // Applies a function to each part of this update and the same part of another.
  template <class Function>
  OF_INLINE Update with(Update other, Function function) const {
    other.term = function(term, other.term);
    if constexpr (kIsPresent<Scale>) other.scale = function(scale, other.scale);
    if constexpr (kIsPresent<Resets>) other.resets = function(resets, other.resets);
    return other;
  }
};

}  // namespace of
