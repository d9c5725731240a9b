// The loop around a pointwise body on the CPU.
#pragma once

#include <array>
#include <utility>

#include "runtime/core/formulas.h"
#include "runtime/cpu/blocks.h"
#include "runtime/cpu/elementary.h"
#include "runtime/cpu/half.h"

namespace of {

template <class T>
[[noreturn, gnu::cold, gnu::noinline]] void fail_lane(Vec<bool, T> holds, const char* message) {
  int lane = 0;
  while (holds[lane]) ++lane;
  throw ElementFault{message, lane};
}

template <class T>
OF_INLINE void require(Vec<bool, T> holds, const char* message) {
  if (any(~holds)) [[unlikely]]
    fail_lane(holds, message);
}

// `Body` takes a vector of each input, then a reference to a vector of each result.
template <class T, class Result, int kInputs, int kResults, bool kCanFail>
class Pointwise {
 public:
  template <class Body>
  static void run(const Call& call, std::array<int, kInputs> inputs, int64_t grain,
                  const Body& body) {
    BlockKernel::Function validate = nullptr;
    if constexpr (kCanFail) validate = loop<Body, /*kStores=*/false>;
    run_blocks(call, {loop<Body, /*kStores=*/true>, validate, &body, inputs.data(), kInputs,
                      kResults, std::is_same_v<Result, bool>, kLanes<T>, grain});
  }

 private:
  template <class Body, bool kStores>
  [[gnu::flatten]] static void loop(const void* erased, void* const* pointers, int64_t count) {
    // Local copies cannot alias the results, so they stay in registers.
    const Body body = *static_cast<const Body*>(erased);
    std::array<void*, kInputs + (kStores ? kResults : 0)> data;
    std::copy_n(pointers, data.size(), data.begin());
    int64_t at = 0;
    const auto step = [&]<size_t... kIn, size_t... kOut>(std::index_sequence<kIn...>,
                                                         std::index_sequence<kOut...>) {
      Vec<Result, T> results[kResults];
      body(load(static_cast<const T*>(data[kIn]) + at)..., results[kOut]...);
      if constexpr (kStores)
        (store(results[kOut], static_cast<Result*>(data[kInputs + kOut]), at), ...);
    };
    try {
      for (; at < count; at += kLanes<T>) {
        step(std::make_index_sequence<kInputs>(), std::make_index_sequence<kResults>());
      }
    } catch (ElementFault& fault) {
      fault.index += at;
      throw;
    }
  }

  OF_INLINE static Vec<T> load(const T* source) {
    if constexpr (std::is_same_v<T, bool>)
      return Vec<uint8_t, T>::load(source) != 0;
    else
      return Vec<T>::load(source);
  }

  OF_INLINE static void store(Vec<Result, T> value, Result* target, int64_t at) {
    if (kResults > 1 && !target) return;
    if constexpr (std::is_same_v<Result, bool>)
      cast<uint8_t>(value).store(target + at);
    else
      value.store(target + at);
  }
};

}  // namespace of
