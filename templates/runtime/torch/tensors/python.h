// Python's numbers and lists, for composite bodies and tensor-level formulas. Whatever can
// stay symbolic does, so that torch.compile does not specialise on a size.
#pragma once

#include <cmath>
#include <functional>
#include <variant>

#include "runtime/torch/tensor_call.h"
#include "runtime/torch/tensors/maths.h"
#include "runtime/torch/tensors/values.h"

namespace of::py {

// These fix a symbolic value: a compiled graph then holds for that value alone.
inline int64_t concrete(const c10::SymInt& x) { return x.guard_int(__FILE__, __LINE__); }
inline double concrete(const c10::SymFloat& x) { return x.guard_float(__FILE__, __LINE__); }
std::vector<int64_t> concrete(const std::vector<c10::SymInt>& list);
std::vector<c10::SymInt> symbolic(const std::vector<int64_t>& list);

c10::SymFloat real(const at::Scalar& x);
c10::SymInt integer(const at::Scalar& x);

// A number made from `a ** b`, where an int is needed.
c10::SymInt exact_integer(const char* op, const at::Scalar& x);

c10::SymInt floor(const at::Scalar& x);
c10::SymInt ceil(const at::Scalar& x);
c10::SymInt trunc(const at::Scalar& x);
c10::SymInt round(const at::Scalar& x);

// Python's ints have no limit, so these raise where they would wrap. With Scalars, the result is an
// integer if both are.
int64_t add(const char* op, int64_t a, int64_t b);
int64_t subtract(const char* op, int64_t a, int64_t b);
int64_t multiply(const char* op, int64_t a, int64_t b);
int64_t shift_left(const char* op, int64_t a, int64_t count);
int64_t shift_right(const char* op, int64_t a, int64_t count);
c10::SymInt add(const char* op, const c10::SymInt& a, const c10::SymInt& b);
c10::SymInt subtract(const char* op, const c10::SymInt& a, const c10::SymInt& b);
c10::SymInt multiply(const char* op, const c10::SymInt& a, const c10::SymInt& b);
c10::SymInt floor_divide(const char* op, const c10::SymInt& a, const c10::SymInt& b);
c10::SymInt modulo(const char* op, const c10::SymInt& a, const c10::SymInt& b);
c10::SymInt integer_power(const char* op, const c10::SymInt& base, int64_t exponent);
c10::SymFloat power(const c10::SymFloat& base, const c10::SymFloat& exponent);

// Applies a function to two Scalars, as integers if both are.
template <class Function>
at::Scalar combine(const at::Scalar& a, const at::Scalar& b, Function function) {
  if (a.isIntegral(true) && b.isIntegral(true)) return function(integer(a), integer(b));
  return function(real(a), real(b));
}

at::Scalar scalar_add(const char* op, const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_subtract(const char* op, const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_multiply(const char* op, const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_floor_divide(const char* op, const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_modulo(const char* op, const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_power(const char* op, const at::Scalar& a, const at::Scalar& b);

// The winner keeps its kind, so `max(2, 0.5)` is an int.
at::Scalar scalar_max(const at::Scalar& a, const at::Scalar& b);
at::Scalar scalar_min(const at::Scalar& a, const at::Scalar& b);

// A number where a tensor is needed. It promotes as a Python number does.
Tensor as_tensor(const at::Scalar& x);
inline bool is_number(const Tensor& x) { return x.unsafeGetTensorImpl()->is_wrapped_number(); }
at::Scalar as_number(const Tensor& x);

// The lowest and the highest value of an integer dtype.
std::pair<int64_t, int64_t> integer_range(at::ScalarType type);
void check_fits(const at::Scalar& x, at::ScalarType type);

// A number as a 0-d tensor, with the device and the dtype that it has when it meets `other`.
Tensor number_beside(const at::Scalar& x, const Tensor& other);

// Rounds what was computed from `widened(original)`.
Tensor narrowed(const Tensor& result, const Tensor& original);

// What `target += x` leaves, given `target + x`: torch keeps the target's dtype.
Tensor updated(const Tensor& target, const Tensor& result);

// Raises if an index is out of range, where torch would go on to write out of bounds.
Tensor sparse_coo(const Tensor& indices, const Tensor& values, c10::SymIntArrayRef sizes);

at::TensorOptions options(std::optional<at::ScalarType> dtype, std::optional<at::Device> device,
                          at::TensorOptions otherwise = {});

inline at::TensorOptions options(at::TensorOptions given, std::optional<at::Layout> layout,
                                 std::optional<bool> pin_memory) {
  return (layout ? given.layout(layout) : given).pinned_memory(pin_memory);
}

bool autocasts(const std::string& device_type);

// `torch.tensor` of a list of integers.
Tensor vector(c10::SymIntArrayRef items, at::TensorOptions options);

// `out=`: resizes a tensor for a result, and copies that to it.
void write_out(const char* op, const Tensor& out, const Tensor& result);

// Raises unless a tensor has that many axes to subscript.
Tensor with_axes(const char* op, Tensor x, int64_t count);

// How many axes an index tensor covers, beyond one: a mask covers as many as it has.
int64_t extra_axes(const Tensor& index);

// `x[..., i, :, j]`, given the axes of the index tensors.
Tensor index(const Tensor& x, const std::vector<int64_t>& axes, const std::vector<Tensor>& indices);
// Assigns to the same. With no index tensors, it assigns to all of `x`.
void index_put(const Tensor& x, const std::vector<int64_t>& axes,
               const std::vector<Tensor>& indices, Tensor value);

// How ATen takes a `Tensor?[]`.
c10::List<std::optional<Tensor>> boxed_list(const std::vector<std::optional<Tensor>>& list);

int64_t range_length(const char* op, int64_t start, int64_t stop, int64_t step);

// The item at an index of a range. It fits in 64 bits, even where `index * step` does not.
inline int64_t range_item(uint64_t start, uint64_t step, uint64_t index) {
  return static_cast<int64_t>(start + index * step);
}

// The position of `list[index]`.
int64_t position(const char* op, int64_t index, int64_t length);

// Where a bound of a slice falls, or the argument of `insert`.
inline int64_t clipped(int64_t index, int64_t length, int64_t first = 0) {
  return std::clamp(index < 0 ? index + length : index, first, length + first);
}

template <class T>
int64_t len(const std::vector<T>& list) {
  return list.size();
}

template <class T>
T item(const char* op, const std::vector<T>& list, int64_t index) {
  return list[position(op, index, len(list))];
}

template <class T>
std::vector<T> slice(const char* op, const std::vector<T>& list, std::optional<int64_t> start,
                     std::optional<int64_t> stop, int64_t step) {
  const int64_t length = len(list), first = step < 0 ? -1 : 0;
  const int64_t from = start ? clipped(*start, length, first) : step < 0 ? length - 1 : 0;
  const int64_t to = stop ? clipped(*stop, length, first) : step < 0 ? -1 : length;
  std::vector<T> found;
  for (int64_t i = 0, count = range_length(op, from, to, step); i < count; ++i)
    found.push_back(list[from + i * step]);
  return found;
}

template <class T>
std::vector<T> concatenate(std::vector<T> list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
  return list;
}

template <class T>
std::vector<T> repeat(const std::vector<T>& list, int64_t times) {
  std::vector<T> found;
  for (int64_t i = 0; i < times && !list.empty(); ++i)
    found.insert(found.end(), list.begin(), list.end());
  return found;
}

template <class T>
void insert(std::vector<T>& list, int64_t index, std::type_identity_t<T> value) {
  list.insert(list.begin() + clipped(index, len(list)), std::move(value));
}

template <class T>
void remove_at(const char* op, std::vector<T>& list, int64_t index) {
  list.erase(list.begin() + position(op, index, len(list)));
}

template <class T>
std::vector<T> sorted(std::vector<T> list) {
  std::stable_sort(list.begin(), list.end(),
                   [](const T& a, const T& b) { return combine(a, b, std::less()).toBool(); });
  return list;
}

template <class T>
bool contains(const std::vector<T>& list, const std::type_identity_t<T>& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

// An argument such as `int[2]`, which torch lets a caller give any length. As in ATen, it may be
// empty, and an `int[1]` may have any number of items.
template <class T>
std::vector<T> of_length(const char* op, const std::string& name, std::vector<T> list,
                         int64_t length) {
  TORCH_CHECK(len(list) == length || list.empty() || length == 1, op, ": ", name, " must have ",
              length, " items, not ", len(list));
  return list;
}

// ATen takes an optional list as a view.
template <class T>
c10::OptionalArrayRef<T> view(const std::optional<std::vector<T>>& list) {
  return list ? c10::OptionalArrayRef<T>(c10::ArrayRef<T>(*list)) : std::nullopt;
}

// A value in a message.
std::string str(at::ScalarType dtype);
inline std::string str(bool flag) { return flag ? "True" : "False"; }
template <class T>
std::string str(const T& value) {
  if constexpr (kIsOptional<T>) {
    return value ? str(*value) : "None";
  } else if constexpr (kIsList<T>) {
    std::string text;
    for (const typename T::value_type& item : value) text += (text.empty() ? "" : ", ") + str(item);
    return "[" + text + "]";
  } else {
    return c10::str(value);
  }
}

}  // namespace of::py
