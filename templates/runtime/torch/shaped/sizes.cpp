#include "runtime/torch/shaped/sizes.h"

namespace of {
namespace {

bool are_plain(const Size& a, const Size& b) {
  return a.value.maybe_as_int() && b.value.maybe_as_int();
}

}  // namespace

bool concrete(const Truth& truth) { return truth.value.guard_bool(__FILE__, __LINE__); }

int64_t concrete(const Size& size) {
  const std::optional<int64_t> plain = size.value.maybe_as_int();
  return plain ? *plain : size.value.guard_int(__FILE__, __LINE__);
}

Truth operator!(const Truth& a) { return a.value.sym_not(); }
Truth operator&&(const Truth& a, const Truth& b) { return a.value.sym_and(b.value); }
Truth operator||(const Truth& a, const Truth& b) { return a.value.sym_or(b.value); }

Truth operator==(const Size& a, const Size& b) { return a.value.sym_eq(b.value); }
Truth operator!=(const Size& a, const Size& b) { return a.value.sym_ne(b.value); }
Truth operator<(const Size& a, const Size& b) { return a.value.sym_lt(b.value); }
Truth operator<=(const Size& a, const Size& b) { return a.value.sym_le(b.value); }
Truth operator>(const Size& a, const Size& b) { return a.value.sym_gt(b.value); }
Truth operator>=(const Size& a, const Size& b) { return a.value.sym_ge(b.value); }

Size add(Size a, Size b) { return a.value + b.value; }
Size subtract(Size a, Size b) { return a.value - b.value; }
Size multiply(Size a, Size b) { return a.value * b.value; }
Size negate(Size a) { return c10::SymInt(0) - a.value; }
Size min(Size a, Size b) { return a.value.min(b.value); }
Size max(Size a, Size b) { return a.value.max(b.value); }

// SymInt rounds down where it is symbolic, but toward zero where it is not.
Size floor_divide(Size a, Size b) {
  if (are_plain(a, b)) return floor_divide(concrete(a), concrete(b));
  return b.value.maybe_as_int() == 0 ? Size() : Size(a.value / b.value);
}

Size floor_modulo(Size a, Size b) {
  if (are_plain(a, b)) return floor_modulo(concrete(a), concrete(b));
  return b.value.maybe_as_int() == 0 ? Size() : Size(a.value % b.value);
}

Size trip_count(Size start, Size stop, Size step) {
  if (are_plain(start, stop) && step.value.maybe_as_int())
    return trip_count(concrete(start), concrete(stop), concrete(step));
  return negate(floor_divide(subtract(start, stop), step));
}

}  // namespace of
