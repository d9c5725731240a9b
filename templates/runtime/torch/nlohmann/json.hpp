// torch's vmap headers include this library, which its wheels do not ship, for two inline
// functions that are never called here. These declarations let them parse. The folder is
// searched last, so the real header wins where there is one.
#pragma once

#include <string>

namespace nlohmann {

class json {
 public:
  json();
  template <class T>
  json(const T& value);
  static json parse(const std::string& text);
  std::string dump() const;
  template <class T>
  T get() const;
};

}  // namespace nlohmann
