// The loop around a pointwise body on the CPU, where tensors have dtypes of their own.
#pragma once

#include "runtime/core/views.h"
#include "runtime/cpu/pointwise.h"

namespace of {

// Stands for the dtype that a call has promoted to.
constexpr int kPromoted = -1;
// For the input that gives each element's position, as an i64. See Note [Positions].
constexpr int kPosition = -2;

// `kTypes` has the dtype of each input, and then that of each output.
template <class T, int kInputs, bool kCanFail, int... kTypes>
class MixedPointwise {
 public:
  template <class Body>
  static void run(const Call& call, std::array<int, kInputs> inputs, int64_t grain,
                  const Body& body) {
    const DType dtypes[] = {(kTypes == kPromoted ? call.dtype : dtype_of(kTypes))...};
    int numbering = -1, operand = 0;
    ((numbering = kTypes == kPosition ? operand : numbering, ++operand), ...);
    BlockKernel::Function validate = nullptr;
    if constexpr (kCanFail) validate = loop<Body, /*kStores=*/false>;
    run_blocks(call, {loop<Body, /*kStores=*/true>, validate, &body, inputs.data(), kInputs,
                      kOutputs, /*returns_bool=*/false, kLanes<T>, grain, dtypes, numbering});
  }

 private:
  static constexpr int kOutputs = sizeof...(kTypes) - kInputs;

  static constexpr DType dtype_of(int type) { return type < 0 ? i64 : DType(type); }

  // A block holds each operand as what it loads as.
  template <size_t kOperand>
  using Element = std::tuple_element_t<
      kOperand,
      std::tuple<std::conditional_t<kTypes == kPromoted, T, Loaded<dtype_of(kTypes)>>...>>;

  template <class Body, bool kStores>
  [[gnu::flatten]] static void loop(const void* erased, void* const* pointers, int64_t count) {
    // Local copies cannot alias the outputs, so they stay in registers.
    const Body body = *static_cast<const Body*>(erased);
    std::array<void*, kInputs + (kStores ? kOutputs : 0)> data;
    std::copy_n(pointers, data.size(), data.begin());
    int64_t at = 0;
    const auto step = [&]<size_t... kIn, size_t... kOut>(std::index_sequence<kIn...>,
                                                         std::index_sequence<kOut...>) {
      std::tuple<Vec<Element<kInputs + kOut>, T>...> outputs;
      body(load<Element<kIn>>(data[kIn], at)..., std::get<kOut>(outputs)...);
      if constexpr (kStores) (store(std::get<kOut>(outputs), data[kInputs + kOut], at), ...);
    };
    try {
      for (; at < count; at += kLanes<T>)
        step(std::make_index_sequence<kInputs>(), std::make_index_sequence<kOutputs>());
    } catch (ElementFault& fault) {
      fault.index += at;
      throw;
    }
  }

  template <class U>
  OF_INLINE static Vec<U, T> load(const void* source, int64_t at) {
    if constexpr (std::is_same_v<U, bool>)
      return Vec<uint8_t, T>::load(static_cast<const U*>(source) + at) != 0;
    else
      return Vec<U, T>::load(static_cast<const U*>(source) + at);
  }

  template <class U>
  OF_INLINE static void store(Vec<U, T> value, void* target, int64_t at) {
    if (!target) return;
    if constexpr (std::is_same_v<U, bool>)
      cast<uint8_t>(value).store(static_cast<U*>(target) + at);
    else
      value.store(static_cast<U*>(target) + at);
  }
};

}  // namespace of
