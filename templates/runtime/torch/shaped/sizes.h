// The language's integer arithmetic on sizes that may be symbolic.
#pragma once

#include <c10/core/SymBool.h>
#include <c10/core/SymInt.h>

#include "runtime/core/formulas.h"

namespace of {

struct Truth {
  Truth(bool value = false) : value(value) {}
  Truth(c10::SymBool value) : value(std::move(value)) {}

  c10::SymBool value;
};

struct Size {
  Size(int64_t value = 0) : value(value) {}
  Size(c10::SymInt value) : value(std::move(value)) {}

  c10::SymInt value;
};

// The value itself. A compiled program then serves only calls that agree on it.
bool concrete(const Truth& truth);
int64_t concrete(const Size& size);

// Zero or false for a symbol, on which the compiled program then does not depend.
inline int64_t unless_symbolic(Size size) { return size.value.maybe_as_int().value_or(0); }
inline bool unless_symbolic(Truth truth) { return truth.value.maybe_as_bool().value_or(false); }

// Whether it holds whatever the symbols stand for.
inline bool is_evident(const Truth& truth) { return truth.value.maybe_as_bool().value_or(false); }

Truth operator!(const Truth& a);
Truth operator&&(const Truth& a, const Truth& b);
Truth operator||(const Truth& a, const Truth& b);

Truth operator==(const Size& a, const Size& b);
Truth operator!=(const Size& a, const Size& b);
Truth operator<(const Size& a, const Size& b);
Truth operator<=(const Size& a, const Size& b);
Truth operator>(const Size& a, const Size& b);
Truth operator>=(const Size& a, const Size& b);

// These take their operands by value, so that they win over the templates for numbers.
Size add(Size a, Size b);
Size subtract(Size a, Size b);
Size multiply(Size a, Size b);
Size negate(Size a);
Size floor_divide(Size a, Size b);
Size floor_modulo(Size a, Size b);
Size trip_count(Size start, Size stop, Size step);
Size min(Size a, Size b);
Size max(Size a, Size b);

}  // namespace of
