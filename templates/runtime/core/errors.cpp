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

}  // namespace

Shown::Shown(DType given, const void* value) : bits(0), dtype(compute_dtype(given)) {
  std::memcpy(&bits, value, size_of(dtype));
}

std::string Shown::str() const {
  const void* value = &bits;
  switch (dtype) {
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
    case u32:
      return show<uint32_t>(value);
    case i64:
      return show<int64_t>(value);
    case f64:
      return show<double>(value);
    default:
      return show<float>(value);
  }
}

void fail(const char* op, const char* message, std::initializer_list<Shown> values) {
  fail(op, describe_fault(message, values.size(), nullptr, values.begin()));
}

void fail(const char* op, const std::string& message) {
  throw std::runtime_error(op + (": " + message));
}

void refuse(const char* op, const char* message, std::initializer_list<Shown> values) {
  refuse(op, describe_fault(message, values.size(), nullptr, values.begin()));
}

void refuse(const char* op, const std::string& message) { throw Refusal(op + (": " + message)); }

std::string Number::str() const { return is_integer ? show<int64_t>(&i64) : show<double>(&f64); }

void Argument::refuse_number() const {
  refuse(op, name + (" = " + number.str()) + " does not fit the inputs' integer dtype");
}

void Argument::refuse_choice(const char* allowed) const {
  const std::string given = text.data() ? "'" + std::string(text) + "'" : number.str();
  refuse(op, name + (" must be one of " + std::string(allowed)) + ", not " + given);
}

std::string filled_in(std::string_view message, const std::vector<std::string>& values) {
  std::string text;
  for (size_t at = 0, next = 0; at < message.size(); ++at) {
    const bool is_marked = !values.empty() && message[at] == '{';
    if (is_marked && message[++at] == '}')
      text += values[next++];
    else
      text += message[at];
  }
  return text;
}

std::string describe_fault(const char* message, int count, const char* const* names,
                           const Shown* values) {
  std::vector<std::string> texts;
  for (int i = 0; i < count; ++i) texts.push_back(values[i].str());
  if (count == 0 || !names || !names[0]) return filled_in(message, texts);
  std::string text = message;
  for (int i = 0; i < count; ++i) text += (i ? ", " : " (") + (names[i] + (" = " + texts[i]));
  return text + ")";
}

}  // namespace of
