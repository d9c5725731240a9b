#include "runtime/torch/tensors/python.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/torch/arguments.h"

namespace of::py {
namespace {

c10::SymInt whole(double x) {
  TORCH_CHECK(std::abs(x) < 0x1p62, "cannot convert ", x, " to an integer");
  return static_cast<int64_t>(x);
}

void check_divisor(const char* op, const c10::SymInt& divisor) {
  TORCH_SYM_CHECK(divisor.sym_ne(0), op, ": ZeroDivisionError");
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
  if (x.isFloatingPoint()) return trunc(real(x));
  return x.isSymInt() ? x.toSymInt() : c10::SymInt(x.toLong());
}

c10::SymInt floor(const c10::SymFloat& x) {
  return x.is_symbolic() ? c10::SymInt(x.toSymNodeImpl()->floor()) : whole(std::floor(concrete(x)));
}

c10::SymInt ceil(const c10::SymFloat& x) {
  return x.is_symbolic() ? c10::SymInt(x.toSymNodeImpl()->ceil()) : whole(std::ceil(concrete(x)));
}

c10::SymInt trunc(const c10::SymFloat& x) { return x < c10::SymFloat(0) ? ceil(x) : floor(x); }

c10::SymInt round(const c10::SymFloat& x) { return whole(std::nearbyint(concrete(x))); }

// SymInt's own operators follow Python for symbolic values, and C++ for plain ones.
c10::SymInt floor_divide(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  check_divisor(op, b);
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(of::floor_divide<int64_t>(*x, *y)) : a / b;
}

c10::SymInt modulo(const char* op, const c10::SymInt& a, const c10::SymInt& b) {
  check_divisor(op, b);
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  return x && y ? c10::SymInt(of::floor_modulo<int64_t>(*x, *y)) : a % b;
}

c10::SymInt integer_power(const char* op, const c10::SymInt& base, int64_t exponent) {
  TORCH_CHECK(exponent >= 0, op, ": an integer cannot be raised to the negative power ", exponent);
  if (exponent == 0) return 1;
  const c10::SymInt root = integer_power(op, base, exponent / 2);
  return exponent % 2 ? root * root * base : root * root;
}

c10::SymFloat power(const c10::SymFloat& base, const c10::SymFloat& exponent) {
  if (!base.is_symbolic()) return std::pow(concrete(base), concrete(exponent));
  const c10::SymNode node = base.toSymNodeImpl();
  return c10::SymFloat(node->float_pow(node->wrap_float(concrete(exponent))));
}

at::Scalar scalar_floor_divide(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (a.isIntegral(true) && b.isIntegral(true)) return floor_divide(op, integer(a), integer(b));
  return of::floor_divide<double>(a.toDouble(), b.toDouble());
}

at::Scalar scalar_modulo(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (a.isIntegral(true) && b.isIntegral(true)) return modulo(op, integer(a), integer(b));
  return of::floor_modulo<double>(a.toDouble(), b.toDouble());
}

at::Scalar scalar_power(const char* op, const at::Scalar& a, const at::Scalar& b) {
  if (a.isIntegral(true) && b.isIntegral(true) && b.toLong() >= 0)
    return integer_power(op, integer(a), b.toLong());
  return power(real(a), real(b));
}

Tensor as_tensor(const at::Scalar& x) { return at::native::wrapped_scalar_tensor(x); }

Tensor number_beside(const at::Scalar& x, const Tensor& other) {
  return at::scalar_tensor(x, other.options().dtype(at::result_type(other, x)));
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

Tensor index(const Tensor& x, const std::vector<int64_t>& axes,
             const std::vector<Tensor>& indices) {
  // A mask covers as many axes as it has.
  const auto extra = [](const Tensor& t) { return t.scalar_type() == at::kBool ? t.dim() - 1 : 0; };
  int64_t rank = x.dim();
  for (const Tensor& tensor : indices) rank -= extra(tensor);
  c10::List<std::optional<Tensor>> list;
  for (size_t i = 0; i < axes.size(); ++i) {
    list.resize(c10::maybe_wrap_dim(axes[i], rank, /*wrap_scalar=*/false));
    list.push_back(indices[i]);
  }
  return x.index(list);
}

int64_t range_length(const char* op, int64_t start, int64_t stop, int64_t step) {
  TORCH_CHECK_VALUE(step != 0, op, ": a step cannot be zero");
  if (step > 0 ? start >= stop : start <= stop) return 0;
  return (stop - start - (step > 0 ? 1 : -1)) / step + 1;
}

int64_t position(const char* op, int64_t index, int64_t length) {
  TORCH_CHECK_INDEX(-length <= index && index < length, op, ": index ", index,
                    " is out of range for a list of ", length);
  return index < 0 ? index + length : index;
}

std::string str(at::ScalarType dtype) { return dtype_name(dtype); }

}  // namespace of::py
