// What a composite body or a tensor-level formula takes and returns.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <atomic>

#include "runtime/torch/op.h"

namespace c10 {
class OperatorHandle;
}

namespace of {

using at::Tensor;

// A tensor as a formula sees it. Its data is kept only if the formula reads that, and the
// methods have Tensor's names, so that generated code treats the two alike.
class Described {
 public:
  Described() = default;
  explicit Described(const Tensor& like) : sizes_(like.sym_sizes()), options_(like.options()) {}
  Described(c10::SymIntArrayRef sizes, at::TensorOptions options)
      : sizes_(sizes), options_(options) {}

  c10::SymIntArrayRef sym_sizes() const { return sizes_; }
  c10::SymInt sym_size(int64_t axis) const {
    return sizes_[c10::maybe_wrap_dim(axis, dim(), /*wrap_scalar=*/false)];
  }
  c10::SymInt sym_numel() const;
  int64_t dim() const { return sizes_.size(); }
  at::TensorOptions options() const { return options_; }
  at::ScalarType scalar_type() const { return options_.dtype().toScalarType(); }
  at::Device device() const { return options_.device(); }

  // A gradient or a tangent that is undefined reads as zeros.
  Tensor tensor() const;

  Tensor data;

 private:
  c10::SymDimVector sizes_;
  at::TensorOptions options_;
};

std::vector<Tensor> tensors(const std::vector<Described>& list);

// Whether autograd gave no value for a gradient or a tangent.
inline bool is_missing(const Described& seed) { return !seed.data.defined(); }
inline bool is_missing(const std::optional<Described>& seed) { return !seed || is_missing(*seed); }
inline bool is_missing(const std::vector<Described>& seeds) {
  return std::ranges::all_of(seeds, [](const Described& seed) { return is_missing(seed); });
}

// A term of a formula. If all its seeds are missing, a NaN in it is zero times an infinite slope.
inline Tensor term(Tensor value, bool lacks_seeds) {
  const bool clears = lacks_seeds && value.layout() == at::kStrided;
  return clears ? value.masked_fill(value.isnan(), 0) : std::move(value);
}

// The arguments of derived kernels. The rare ones take halves as float32.
Tensor widened(const Tensor& tensor);
std::optional<Tensor> widened(const std::optional<Tensor>& tensor);

// Zeros that take no memory, for a tensor that was not saved since its values do not matter.
Tensor hollow(const Described& like, bool widens);
std::optional<Tensor> hollow(const std::optional<Described>& like, bool widens);

// A gradient that was not wanted is empty, and so is its seed, which then counts as zeros.
Tensor seed_of(const Described& input, const std::optional<Tensor>& seed, bool was_wanted);
std::optional<Tensor> seed_of(const std::optional<Described>& input,
                              const std::optional<Tensor>& seed, bool was_wanted);

template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;
template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

// IValue::to refuses a symbolic number for a plain one, and lists of the other kind.
template <class T>
T unbox(const c10::IValue& value) {
  if constexpr (kIsOptional<T>) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return std::nullopt;
    return unbox<typename T::value_type>(value);
  } else if constexpr (kIsList<T>) {
    T list;
    list.reserve(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef())
      list.push_back(unbox<typename T::value_type>(item));
    return list;
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value.toScalar().to<T>();
  } else {
    return value.to<T>();
  }
}

class Values {
 public:
  Values(const char* op, const c10::IValue* plain, const std::vector<Described>* described = {})
      : op(op), plain_(plain), described_(described) {}

  template <class T>
  T get(int position) const {
    if constexpr (std::is_same_v<T, std::vector<Described>>) {
      return described_[position];
    } else if constexpr (std::is_same_v<T, Described>) {
      return described_[position].at(0);
    } else if constexpr (std::is_same_v<T, std::optional<Described>>) {
      return described_[position].empty() ? T() : T(described_[position][0]);
    } else if constexpr (std::is_same_v<T, std::vector<std::optional<Described>>>) {
      // The plain value says which items are present.
      T items;
      auto next = described_[position].begin();
      for (const c10::IValue& is_given : plain_[position].toListRef())
        items.push_back(is_given.toBool() ? std::optional(*next++) : std::nullopt);
      return items;
    } else {
      return unbox<T>(plain_[position]);
    }
  }

  // Checks an argument against the op's `types`.
  void require_dtype(int position, const std::string& name,
                     c10::ArrayRef<at::ScalarType> taken) const;

  const char* const op;

 private:
  const c10::IValue* plain_;
  const std::vector<Described>* described_;
};

// The tensors of each result: one, a list, or none for None.
struct Results {
  template <class... Types>
  explicit Results(Types... results) {
    (add(std::move(results)), ...);
  }

  std::vector<std::vector<Tensor>> groups;
  // The results that hold no tensors, such as numbers, each with its index.
  std::vector<std::pair<int, c10::IValue>> others;

 private:
  template <class T>
  void add(T other) {
    others.emplace_back(groups.size(), std::move(other));
    groups.emplace_back();
  }
  void add(Tensor tensor) { groups.emplace_back().push_back(std::move(tensor)); }
  void add(std::vector<Tensor> list) { groups.push_back(std::move(list)); }
  template <class T>
  void add(std::optional<T> result) {
    result ? add(std::move(*result)) : add(std::vector<Tensor>());
  }
};

// An op of the library. It is looked up on its first call, when all have been defined.
class Callee {
 public:
  constexpr Callee(const char* name, const char* overload) : name_(name), overload_(overload) {}

  template <class Returned, class... Arguments>
  Returned call(Arguments&&... arguments) {
    std::vector<c10::IValue> stack;
    stack.reserve(sizeof...(arguments));
    (stack.emplace_back(std::forward<Arguments>(arguments)), ...);
    call_boxed(stack);
    Returned returned;
    take(stack.data(), returned);
    return returned;
  }

 private:
  void call_boxed(std::vector<c10::IValue>& stack);

  template <class T>
  static void take(const c10::IValue* value, T& result) {
    result = unbox<T>(*value);
  }
  template <class... Types>
  static void take(const c10::IValue* values, std::tuple<Types...>& results) {
    std::apply([&](auto&... result) { (take(values++, result), ...); }, results);
  }

  const char* name_;
  const char* overload_;
  std::atomic<const c10::OperatorHandle*> handle_ = nullptr;
};

}  // namespace of
