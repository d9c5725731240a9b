#include "runtime/torch/tensors/maths.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/result_type.h>

#include <numbers>

#include "runtime/torch/arguments.h"
#include "runtime/torch/tensors/python.h"
#include "runtime/torch/tensors/rules.h"

namespace of::maths {
namespace {

using D = const Tensor&;
using X = const Operands&;
constexpr auto kOfResult = Rule::Reads::result;

Tensor zeroed(Tensor result, const Tensor& factor) {
  if (result.layout() != at::kStrided || factor.layout() != at::kStrided) return result;
  return result.masked_fill(factor.eq(0).to(result.device()), 0);
}

// In a higher derivative both factors are derivatives, so a zero in either prevails.
const Rule kBothTimes(
    "BothTimes", [](X x) { return zeroed(zeroed(x.a * x.b, x.a), x.b); },
    [](D d, X x) { return kBothTimes({d, x.b}); }, [](D d, X x) { return kBothTimes({d, x.a}); });
const Rule kTimes(
    "Times", [](X x) { return zeroed(x.a * x.b, x.a); }, [](D d, X x) { return times(d, x.b); },
    [](D d, X x) { return kBothTimes({d, x.a}); });
const Rule kOver(
    "Over", [](X x) { return zeroed(x.a / x.b, x.a); }, [](D d, X x) { return over(d, x.b); },
    [](D d, X x) { return kBothTimes({d, -over(over(x.a, x.b), x.b)}); });

const Rule kSqrt(
    "Sqrt", [](X x) { return x.a.sqrt(); }, [](D d, X y) { return over(d, 2 * y.a); }, nullptr,
    kOfResult);
const Rule kRsqrt(
    "Rsqrt", [](X x) { return x.a.rsqrt(); }, [](D d, X y) { return times(d, -0.5 * pow(y.a, 3)); },
    nullptr, kOfResult);
const Rule kExp(
    "Exp", [](X x) { return x.a.exp(); }, [](D d, X y) { return times(d, y.a); }, nullptr,
    kOfResult);
const Rule kExpm1(
    "Expm1", [](X x) { return x.a.expm1(); }, [](D d, X x) { return times(d, exp(x.a)); });
const Rule kLog("Log", [](X x) { return x.a.log(); }, [](D d, X x) { return over(d, x.a); });
const Rule kLog2(
    "Log2", [](X x) { return x.a.log2(); },
    [](D d, X x) { return over(d, x.a * std::numbers::ln2); });
const Rule kLog1p(
    "Log1p", [](X x) { return x.a.log1p(); }, [](D d, X x) { return over(d, 1 + x.a); });
const Rule kLgamma(
    "Lgamma", [](X x) { return x.a.lgamma(); }, [](D d, X x) { return times(d, x.a.digamma()); });

// `y * (1 - y)` and `1 - y * y` would lose every digit as y nears 1.
Tensor bell(const Tensor& x) { return sigmoid(x) * sigmoid(-x); }
const Rule kSigmoid(
    "Sigmoid", [](X x) { return x.a.sigmoid(); }, [](D d, X x) { return times(d, bell(x.a)); });
const Rule kTanh(
    "Tanh", [](X x) { return x.a.tanh(); }, [](D d, X x) { return times(d, 4 * bell(2 * x.a)); });

Tensor over_squared_radius(const Tensor& side, X x) { return over(side, x.a * x.a + x.b * x.b); }
const Rule kAtan2(
    "Atan2", [](X x) { return x.a.atan2(x.b); },
    [](D d, X x) { return times(d, over_squared_radius(x.b, x)); },
    [](D d, X x) { return times(d, over_squared_radius(-x.a, x)); });

const Rule kPow(
    "Pow", [](X x) { return x.a.pow(x.b); },
    [](D d, X x) { return times(d, times(x.b, pow(x.a, x.b - 1))); },
    [](D d, X x) {
      const Tensor base = x.a.where((x.a != 0) | (x.b < 0), 1);
      return times(d, kBothTimes({pow(x.a, x.b), log(base)}));
    });
const Rule kPowNumber(
    "PowNumber", [](X x) { return x.a.pow(x.number); },
    [](D d, X x) {
      const c10::SymFloat exponent = py::real(x.number);
      if (exponent == c10::SymFloat(0)) return d * 0;
      return times(d, pow(x.a, exponent - c10::SymFloat(1)) * x.number);
    });

// The share of `d` that goes to one operand of `max` or `min`.
Tensor share(const Tensor& d, const Tensor& loses, const Tensor& ties) {
  return (d / 2).where(ties, d).masked_fill(loses, 0);
}
const Rule kMax(
    "Max", [](X x) { return x.a.maximum(x.b); },
    [](D d, X x) { return share(d, x.a < x.b, x.a == x.b); },
    [](D d, X x) { return share(d, x.b < x.a, x.a == x.b); });
const Rule kMin(
    "Min", [](X x) { return x.a.minimum(x.b); },
    [](D d, X x) { return share(d, x.a > x.b, x.a == x.b); },
    [](D d, X x) { return share(d, x.b > x.a, x.a == x.b); });

// torch refuses a bound beyond the range of f16, and for an integer tensor may wrap it. `side` is
// -1 for a lower bound and 1 for an upper one.
at::Scalar representable(const at::Scalar& bound, const Tensor& x, int side) {
  const at::ScalarType type = at::result_type(x, bound);
  if (bound.isSymbolic()) return bound;
  if (at::isFloatingType(type)) {
    const double value = bound.toDouble();
    return type == at::kHalf ? at::Scalar(static_cast<double>(at::Half(value))) : bound;
  }
  const auto [lowest, highest] = py::integer_range(type);
  const int64_t value = bound.toLong();
  if (side < 0 ? value < lowest : value > highest) return side < 0 ? lowest : highest;
  py::check_fits(bound, type);
  return bound;
}
const Rule kMaxNumber(
    "MaxNumber", [](X x) { return x.a.clamp_min(representable(x.number, x.a, -1)); },
    [](D d, X x) { return share(d, x.a < x.number, x.a == x.number); });
const Rule kMinNumber(
    "MinNumber", [](X x) { return x.a.clamp_max(representable(x.number, x.a, 1)); },
    [](D d, X x) { return share(d, x.a > x.number, x.a == x.number); });

// x less the nearest even integer.
Tensor half_turns(const Tensor& x) { return x - 2 * (0.5 * x).round(); }

}  // namespace

Tensor times(const Tensor& d, const Tensor& slope) { return kTimes({d, slope}); }
Tensor over(const Tensor& d, const Tensor& divisor) { return kOver({d, divisor}); }
Tensor sqrt(const Tensor& x) { return kSqrt({x}); }
Tensor rsqrt(const Tensor& x) { return kRsqrt({x}); }
Tensor exp(const Tensor& x) { return kExp({x}); }
Tensor expm1(const Tensor& x) { return kExpm1({x}); }
Tensor log(const Tensor& x) { return kLog({x}); }
Tensor log2(const Tensor& x) { return kLog2({x}); }
Tensor log1p(const Tensor& x) { return kLog1p({x}); }
Tensor lgamma(const Tensor& x) { return kLgamma({x}); }
Tensor sigmoid(const Tensor& x) { return kSigmoid({x}); }
Tensor tanh(const Tensor& x) { return kTanh({x}); }
Tensor atan2(const Tensor& y, const Tensor& x) { return kAtan2({y, x}); }
Tensor pow(const Tensor& base, const Tensor& exponent) { return kPow({base, exponent}); }
Tensor pow(const Tensor& base, const at::Scalar& exponent) {
  return kPowNumber({base, {}, exponent});
}
Tensor max(const Tensor& a, const Tensor& b) { return kMax({a, b}); }
Tensor max(const Tensor& x, const at::Scalar& bound) { return kMaxNumber({x, {}, bound}); }
Tensor min(const Tensor& a, const Tensor& b) { return kMin({a, b}); }
Tensor min(const Tensor& x, const at::Scalar& bound) { return kMinNumber({x, {}, bound}); }

Tensor sinpi(const Tensor& x) {
  const Tensor r = half_turns(x);
  return (std::numbers::pi * (r.sign() - r).where(r.abs() > 0.5, r)).sin();
}

Tensor cospi(const Tensor& x) {
  const Tensor r = half_turns(x);
  return (std::numbers::pi * (0.5 + r).where(r < 0, 0.5 - r)).sin();
}

Tensor grad_as(const Tensor& value, const Tensor& proxy) {
  return value.detach() + (proxy - proxy.detach()).where(proxy.isfinite(), 0);
}

}  // namespace of::maths
