// The wording of the errors that kernels raise.
#include <charconv>
#include <cstring>
#include <stdexcept>

#include "runtime/core/call.h"

namespace of {
namespace {

template <class T>
std::string show(const void* value) {
  T number;
  std::memcpy(&number, value, sizeof number);
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number).ptr};
}

std::string show(DType dtype, const void* value) {
  switch (compute_dtype(dtype)) {
    case boolean:
      return *static_cast<const uint8_t*>(value) ? "True" : "False";
    case u8:
      return show<uint8_t>(value);
    case i8:
      return show<int8_t>(value);
    case i16:
      return show<int16_t>(value);
    case i32:
      return show<int32_t>(value);
    case i64:
      return show<int64_t>(value);
    case f64:
      return show<double>(value);
    default:
      return show<float>(value);
  }
}

}  // namespace

void fail(const char* op, const std::string& message) {
  throw std::runtime_error(op + (": " + message));
}

std::string Number::str() const { return is_integer ? show<int64_t>(&i64) : show<double>(&f64); }

void Argument::refuse_number() const {
  fail(op, name + (" = " + number.str()) + " does not fit the inputs' integer dtype");
}

void Argument::refuse_choice(const char* allowed) const {
  const std::string given = text.data() ? "'" + std::string(text) + "'" : number.str();
  fail(op, name + (" must be one of " + std::string(allowed)) + ", not " + given);
}

std::string describe_fault(const char* message, DType dtype, int count, const char* const* names,
                           const void* const* values) {
  std::string text = message;
  for (int i = 0; i < count; ++i) {
    text += (i ? ", " : " (") + std::string(names[i]) + " = " + show(dtype, values[i]);
  }
  return count ? text + ")" : text;
}

}  // namespace of
