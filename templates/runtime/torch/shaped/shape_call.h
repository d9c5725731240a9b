// What a generated shape function works with. It needs none of torch's tensor headers.
#pragma once

#include <initializer_list>
#include <optional>

#include "runtime/torch/shaped/sizes.h"

namespace of {

// One item of a declaration's shape.
struct Declared {
  std::optional<int> group;
  // The length of a new tensor's axis.
  Size size;
  // The dimension that `@` puts it at.
  std::optional<int64_t> place;

  Declared at(int64_t dimension) const { return {group, size, dimension}; }
};

inline Declared group(int number) { return {number}; }
inline Declared axis(Size size = 0) { return {std::nullopt, std::move(size)}; }

// Slots count the op's arguments, then its results, then the body's other tensors.
class ShapeCall {
 public:
  using Pattern = std::initializer_list<Declared>;
  using DTypes = std::initializer_list<std::pair<int, DType>>;

  // An argument. A SymInt has no value here, and is read with `symbol`.
  virtual const Argument& operator[](int position) const = 0;
  virtual Size symbol(int position) const = 0;
  virtual Size symbol(int position, int64_t item) const = 0;

  // Starts on a variant, if the arguments have the dtypes that it gives their slots.
  virtual bool takes(int variant, DTypes dtypes) = 0;
  [[noreturn]] virtual void refuse_dtypes() const = 0;

  // Finds an argument's axes. A group's first use binds it, and later ones check it.
  virtual void match(int slot, const char* name, Pattern pattern, const char* text) = 0;
  // Describes a new tensor, with the stride order of the argument `like` if that is given.
  virtual void create(int slot, const char* name, Pattern pattern, int like = -1) = 0;
  // Describes the part of another slot's tensor that shorter groups reach.
  virtual void subview(int slot, const char* name, Pattern pattern, int base) = 0;

  virtual Size size(int slot, int axis) const = 0;
  // Stands for a result's length that depends on data.
  virtual Size unknown(int number) = 0;
  virtual Truth within(int inner, int outer) const = 0;

  template <class... Values>
  void require(const Truth& holds, const char* message, const Values&... values) const {
    if (!holds.value.expect_true(__FILE__, __LINE__)) refuse(message, {text_of(values)...});
  }

 protected:
  ~ShapeCall() = default;

  [[noreturn]] virtual void refuse(const char* message, std::vector<std::string> values) const = 0;

 private:
  static std::string text_of(const Size& size);
  template <class T>
  static std::string text_of(T number) {
    return Shown(number).str();
  }
};

}  // namespace of
