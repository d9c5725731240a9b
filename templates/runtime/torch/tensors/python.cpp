#include "runtime/torch/tensors/python.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "runtime/torch/arguments.h"

namespace of::py {
namespace {

c10::SymInt whole(double x) {
  TORCH_CHECK(-0x1p63 <= x && x < 0x1p63, "cannot convert ", x, " to an integer");
  return static_cast<int64_t>(x);
}

void check_divisor(const char* op, const c10::SymInt& divisor) {
  TORCH_SYM_CHECK(divisor.sym_ne(0), op, ": ZeroDivisionError");
}

void check_overflow(const char* op, bool overflows, int64_t a, const char* symbol, int64_t b) {
  TORCH_CHECK(!overflows, op, ": OverflowError: ", a, " ", symbol, " ", b,
              " does not fit in 64 bits");
}

bool are_integers(const at::Scalar& a, const at::Scalar& b) {
  return a.isIntegral(true) && b.isIntegral(true);
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// What is left to index once the 0-d index tensors have been applied, and the others as a list.
// Only `as_view` reads their values, which a tracer may not have.
std::pair<Tensor, c10::List<std::optional<Tensor>>> locate(const Tensor& x,
                                                           const std::vector<int64_t>& axes,
                                                           const std::vector<Tensor>& indices,
                                                           bool as_view) {
  int64_t rank = x.dim();
  for (const Tensor& tensor : indices) rank -= extra_axes(tensor);
  Tensor indexed = x;
  // The index tensors so far, and the axes of `indexed` that they cover beyond one each.
  c10::List<std::optional<Tensor>> list;
  int64_t covered = 0, dropped = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    const Tensor& tensor = indices[i];
    const int64_t place = c10::maybe_wrap_dim(axes[i], rank, /*wrap_scalar=*/false) - dropped;
    if (tensor.dim() == 0 && !is_mask(tensor)) {
      // It acts as an int does, and so has no say in where the other indices' axes go.
      c10::List<std::optional<Tensor>> alone;
      alone.resize(place + covered);
      alone.push_back(tensor.unsqueeze(0));
      indexed = as_view ? indexed.select_symint(place + covered, integer(tensor.item()))
                        : indexed.index(alone).squeeze(place + covered);
      ++dropped;
      continue;
    }
    // A 0-d mask covers a new axis.
    if (tensor.dim() == 0) indexed = indexed.unsqueeze(place + covered);
    list.resize(place);
    list.push_back(tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor);
    covered += std::max<int64_t>(extra_axes(tensor), 0);
  }
  return {indexed, list};
}

}  // namespace

std::vector<int64_t> concrete(const std::vector<c10::SymInt>& list) {
  std::vector<int64_t> found;
  for (const c10::SymInt& item : list) found.push_back(concrete(item));
  return found;
}

std::vector<c10::SymInt> symbolic(const std::vector<int64_t>& list) {
  return {list.begin(), list.end()};
}

c10::SymFloat real(const at::Scalar& x) {
  if (x.isSymInt()) return x.toSymInt();
  return x.isSymFloat() ? x.toSymFloat() : c10::SymFloat(x.toDouble());
}

c10::SymInt integer(const at::Scalar& x) {
  if (x.isFloatingPoint()) return trunc(x);
  return x.isSymInt() ? x.toSymInt() : c10::SymInt(x.toLong());
}

c10::SymInt exact_integer(const char* op, const at::Scalar& x) {
  TORCH_CHECK_TYPE(x.isIntegral(true), op,
                   ": expected an int, but item() or a negative exponent gave ", x);
  return integer(x);
}

c10::SymInt floor(const at::Scalar& x) {
  if (x.isIntegral(true)) return integer(x);
  return x.isSymFloat() ? c10::SymInt(real(x).toSymNodeImpl()->floor())
                        : whole(std::floor(x.toDouble()));
}

c10::SymInt ceil(const at::Scalar& x) {
  if (x.isIntegral(true)) return integer(x);
  return x.isSymFloat() ? c10::SymInt(real(x).toSymNodeImpl()->ceil())
                        : whole(std::ceil(x.toDouble()));
}

c10::SymInt trunc(const at::Scalar& x) { return real(x) < c10::SymFloat(0) ? ceil(x) : floor(x); }

c10::SymInt round(const at::Scalar& x) {
  return x.isIntegral(true) ? integer(x) : whole(std::nearbyint(concrete(real(x))));
}

int64_t add(const char* op, int64_t a, int64_t b) {
  int64_t result;
  check_overflow(op, __builtin_add_overflow(a, b, &result), a, "+", b);
  return result;
}

int64_t subtract(const char* op, int64_t a, int64_t b) {
  int64_t result;
  check_overflow(op, __builtin_sub_overflow(a, b, &result), a, "-", b);
  return result;
}

int64_t multiply(const char* op, int64_t a, int64_t b) {
  int64_t result;
  check_overflow(op, __builtin_mul_overflow(a, b, &result), a, "*", b);
  return result;
}

int64_t shift_left(const char* op, int64_t a, int64_t count) {
  const int64_t result = of::shift_left<int64_t>(a, count);
  check_overflow(op, shift_right(op, result, count) != a || (a && !result), a, "<<", count);
  return result;
}

int64_t shift_right(const char* op, int64_t a, int64_t count) {
  TORCH_CHECK_VALUE(count >= 0, op, ": negative shift count");
  return of::shift_right<int64_t>(a, count);
}

c10::SymInt add(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(add(op, *x, *y)) : a + b;
}

c10::SymInt subtract(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(subtract(op, *x, *y)) : a - b;
}

c10::SymInt multiply(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(multiply(op, *x, *y)) : a * b;
}

// SymInt's own operators follow Python for symbolic values, and C++ for plain ones.
c10::SymInt floor_divide(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  check_divisor(op, b);
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  if (y == -1) return subtract(op, c10::SymInt(0), a);
  return x && y ? c10::SymInt(of::floor_divide<int64_t>(*x, *y)) : a / b;
}

c10::SymInt modulo(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  check_divisor(op, b);
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(of::floor_modulo<int64_t>(*x, *y)) : a % b;
}

c10::SymInt integer_power(const char* op, const c10::SymInt& base, int64_t exponent) {
  if (exponent == 0) return 1;
  const c10::SymInt root = integer_power(op, base, exponent / 2);
  return multiply(op, root, exponent % 2 ? multiply(op, root, base) : root);
}

c10::SymFloat power(const c10::SymFloat& base, const c10::SymFloat& exponent) {
  if (!base.is_symbolic()) return std::pow(concrete(base), concrete(exponent));
  const c10::SymNode node = base.toSymNodeImpl();
  return c10::SymFloat(node->float_pow(node->wrap_float(concrete(exponent))));
}

at::Scalar scalar_add(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b)) return add(op, integer(a), integer(b));
  return real(a) + real(b);
}

at::Scalar scalar_subtract(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b)) return subtract(op, integer(a), integer(b));
  return real(a) - real(b);
}

at::Scalar scalar_multiply(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b)) return multiply(op, integer(a), integer(b));
  return real(a) * real(b);
}

at::Scalar scalar_floor_divide(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b)) return floor_divide(op, integer(a), integer(b));
  return of::floor_divide<double>(a.toDouble(), b.toDouble());
}

at::Scalar scalar_modulo(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b)) return modulo(op, integer(a), integer(b));
  return of::floor_modulo<double>(a.toDouble(), b.toDouble());
}

at::Scalar scalar_power(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (are_integers(a, b) && b.toLong() >= 0) return integer_power(op, integer(a), b.toLong());
  return power(real(a), real(b));
}

at::Scalar scalar_max(const at::Scalar& a, const at::Scalar& b) {
  if (a.isSymbolic() || b.isSymbolic())
    return combine(a, b, [](auto x, auto y) { return x.max(y); });
  return combine(b, a, std::greater()).toBool() || std::isnan(b.toDouble()) ? b : a;
}

at::Scalar scalar_min(const at::Scalar& a, const at::Scalar& b) {
  if (a.isSymbolic() || b.isSymbolic())
    return combine(a, b, [](auto x, auto y) { return x.min(y); });
  return combine(b, a, std::less()).toBool() || std::isnan(b.toDouble()) ? b : a;
}

Tensor as_tensor(const at::Scalar& x) { return at::native::wrapped_scalar_tensor(x); }

// `item` would go through the dispatcher, where a tracer takes it for a tensor's value.
at::Scalar as_number(const Tensor& x) {
  if (x.scalar_type() == at::kBool) return *x.const_data_ptr<bool>();
  if (x.scalar_type() == at::kLong) return *x.const_data_ptr<int64_t>();
  return *x.const_data_ptr<double>();
}

std::pair<int64_t, int64_t> integer_range(at::ScalarType type) {
  const int unused = 64 - 8 * c10::elementSize(type);
  if (!c10::isSignedType(type)) return {0, std::min<uint64_t>(UINT64_MAX >> unused, INT64_MAX)};
  return {INT64_MIN >> unused, INT64_MAX >> unused};
}

void check_fits(const at::Scalar& x, at::ScalarType type) {
  if (x.isSymbolic() || !c10::isIntegralType(type, /*includeBool=*/false)) return;
  const auto [lowest, highest] = integer_range(type);
  TORCH_CHECK(lowest <= x.toLong() && x.toLong() <= highest, x, " does not fit in a tensor of ",
              dtype_name(type));
}

Tensor number_beside(const at::Scalar& x, const Tensor& other) {
  const at::ScalarType type = at::result_type(other, x);
  check_fits(x, type);
  return at::scalar_tensor(x, other.options().dtype(type));
}

Tensor narrowed(const Tensor& result, const Tensor& original) {
  const at::ScalarType type = original.scalar_type();
  return c10::isReducedFloatingType(type) ? result.to(type) : result;
}

Tensor updated(const Tensor& target, const Tensor& result) {
  // A target that is a number takes the result's dtype, as does one that torch could not write to.
  const bool keeps = !is_number(target) && target.dim() == result.dim() &&
                     c10::canCast(result.scalar_type(), target.scalar_type());
  return keeps ? result.to(target.scalar_type()) : result;
}

Tensor sparse_coo(const Tensor& indices, const Tensor& values, c10::SymIntArrayRef sizes) {
  const Tensor wide = indices.to(at::kLong);
  const Tensor sparse = at::_sparse_coo_tensor_unsafe_symint(wide, values, sizes,
                                                             values.options().layout(at::kSparse));
  if (wide.is_meta() || wide.key_set().has(c10::DispatchKey::Python)) return sparse;
  for (int64_t axis = 0; axis < wide.size(0); ++axis) {
    TORCH_CHECK_INDEX(!of::any(wide[axis].lt(0) | wide[axis].ge(sizes[axis])),
                      "sparse_coo_tensor: an index is out of range for axis ", axis, " of size ",
                      sizes[axis]);
  }
  return sparse;
}

at::TensorOptions options(std::optional<at::ScalarType> dtype, std::optional<at::Device> device,
                          at::TensorOptions otherwise) {
  if (dtype) otherwise = otherwise.dtype(*dtype);
  return device ? otherwise.device(*device) : otherwise;
}

bool autocasts(const std::string& device_type) {
  return at::autocast::is_autocast_enabled(c10::Device(device_type).type());
}

Tensor vector(c10::SymIntArrayRef items, at::TensorOptions options) {
  if (!options.has_dtype()) options = options.dtype(at::kLong);
  const auto numbers = c10::asIntArrayRefSlowOpt(items);
  // A fake tensor has no memory to copy to, and a trace must record each number.
  if (items.empty()) return at::zeros({0}, options);
  if (numbers && c10::impl::TorchDispatchModeTLS::stack_len() == 0) {
    std::vector<int64_t> own = numbers->vec();
    const Tensor borrowed = at::from_blob(own.data(), {std::ssize(own)}, at::kLong);
    return borrowed.to(options, /*non_blocking=*/false, /*copy=*/true);
  }
  std::vector<Tensor> parts;
  for (const c10::SymInt& item : items) parts.push_back(at::scalar_tensor(item, options));
  return at::stack(parts);
}

Tensor with_axes(const char* op, Tensor x, int64_t count) {
  TORCH_CHECK_INDEX(count <= x.dim(), op, ": too many indices for a tensor of dimension ", x.dim());
  return x;
}

int64_t extra_axes(const Tensor& index) { return is_mask(index) ? index.dim() - 1 : 0; }

Tensor index(const Tensor& x, const std::vector<int64_t>& axes,
             const std::vector<Tensor>& indices) {
  const auto [indexed, list] = locate(x, axes, indices, /*as_view=*/false);
  return list.empty() ? indexed : indexed.index(list);
}

void index_put(const Tensor& x, const std::vector<int64_t>& axes,
               const std::vector<Tensor>& indices, Tensor value) {
  auto [target, list] = locate(x, axes, indices, /*as_view=*/true);
  if (is_number(value) && list.empty()) return void(target.fill_(as_number(value)));
  if (is_number(value)) value = at::scalar_tensor(as_number(value), target.options());
  if (!list.empty()) return void(target.index_put_(list, value));
  while (value.dim() > target.dim() && value.sym_size(0) == 1) value = value.squeeze(0);
  target.copy_(value);
}

c10::List<std::optional<Tensor>> boxed_list(const std::vector<std::optional<Tensor>>& list) {
  return c10::List<std::optional<Tensor>>(c10::ArrayRef(list));
}

void write_out(const char* op, const Tensor& out, const Tensor& result) {
  TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), op, ": result type ",
              result.scalar_type(), " can't be cast to the desired output type ",
              out.scalar_type());
  // Functionalization cannot resize to symbolic sizes.
  if (out.sym_sizes() != result.sym_sizes()) out.resize_(concrete(result.sym_sizes().vec()));
  out.copy_(result);
}

int64_t range_length(const char* op, int64_t start, int64_t stop, int64_t step) {
  TORCH_CHECK_VALUE(step != 0, op, ": a step cannot be zero");
  if (step > 0 ? start >= stop : start <= stop) return 0;
  const __int128 length = (__int128(stop) - start - (step > 0 ? 1 : -1)) / step + 1;
  check_overflow(op, length > INT64_MAX, stop, "-", start);
  return static_cast<int64_t>(length);
}

int64_t position(const char* op, int64_t index, int64_t length) {
  TORCH_CHECK_INDEX(-length <= index && index < length, op, ": index ", index,
                    " is out of range for a list of ", length);
  return index < 0 ? index + length : index;
}

std::string str(at::ScalarType dtype) { return dtype_name(dtype); }

}  // namespace of::py
