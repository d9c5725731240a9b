// What the torch glue hands to a kernel. Kernels see none of torch's tensor headers, so
// they compile in seconds, and nvcc compiles them without a CUDA build of torch.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define OF_INLINE __host__ __device__ __forceinline__
#else
#define OF_INLINE [[gnu::always_inline]] inline
#endif

// CPU kernels live in a shared library of their own, one for each instruction set.
#define OF_EXPORT [[gnu::visibility("default")]]

namespace of {

enum DType : uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64, u32, f8e4m3, f8e5m2 };

// The most tensors in one kernel: a backward has each of its op's, and a gradient of each.
constexpr int kMaxOperands = 24;

constexpr int size_of(DType dtype) {
  constexpr int kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 4, 1, 1};
  return kSizes[dtype];
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// The type that a dtype's values have once loaded.
constexpr DType compute_dtype(DType dtype) {
  return dtype == f16 || dtype == bf16 || dtype == f8e4m3 || dtype == f8e5m2 ? f32 : dtype;
}

template <class T>
constexpr DType kDType = std::is_same_v<T, bool>       ? boolean
                         : std::is_same_v<T, uint8_t>  ? u8
                         : std::is_same_v<T, uint32_t> ? u32
                         : std::is_same_v<T, float>    ? f32
                         : std::is_same_v<T, double>   ? f64
                         : sizeof(T) == 1              ? i8
                         : sizeof(T) == 2              ? i16
                         : sizeof(T) == 4              ? i32
                                                       : i64;

// A number of any type, on its way into a message.
struct Shown {
  Shown() = default;
  template <class T>
  OF_INLINE explicit Shown(T value) : bits(0), dtype(kDType<T>) {
    ::memcpy(&bits, &value, sizeof value);
  }
  // From an element that has been loaded.
  Shown(DType dtype, const void* value);

  std::string str() const;

  uint64_t bits;
  DType dtype;
};

// A message with a value for each `{}`, and `{` for each `{{`. With no values, it is as given.
std::string filled_in(std::string_view message, const std::vector<std::string>& values);

// "message (self = 7, other = 0)", or without names, the message filled in.
std::string describe_fault(const char* message, int count, const char* const* names,
                           const Shown* values);

// Fails a call with "op: message". Python sees a RuntimeError.
[[noreturn]] void fail(const char* op, const std::string& message);
[[noreturn, gnu::cold]] void fail(const char* op, const char* message,
                                  std::initializer_list<Shown> values);

// The error for arguments that an op does not take, whatever its tensors hold. It comes before
// any write, so override() can leave the call to torch.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void refuse(const char* op, const std::string& message);
[[noreturn, gnu::cold]] void refuse(const char* op, const char* message,
                                    std::initializer_list<Shown> values);

// A number in every precision, so that an f32 kernel never converts a double.
struct Number {
  double f64 = 0;
  float f32 = 0;
  int64_t i64 = 0;
  bool is_integer = true;

  template <class T>
  T as() const {
    if constexpr (std::is_same_v<T, double>)
      return f64;
    else if constexpr (std::is_same_v<T, float>)
      return f32;
    else
      return static_cast<T>(i64);
  }

  template <class T>
  bool fits() const {
    return is_integer && int64_t{as<T>()} == i64;
  }

  std::string str() const;
};

struct Argument {
  const char* op = nullptr;
  const char* name = nullptr;
  bool present = false;

  // A tensor. Sizes and strides are in elements, and not yet broadcast.
  void* data = nullptr;
  int rank = 0;
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;
  // Where `data` is null, one number stands for the whole tensor. It has the type that elements
  // load as, so beside halves it is a float, which may lie in a GPU's memory instead.
  alignas(8) unsigned char constant[8] = {};
  const float* device_constant = nullptr;

  Number number;
  std::string_view text;
  const Number* items = nullptr;
  int64_t length = 0;

  template <class T>
  T as() const {
    if constexpr (std::is_integral_v<T>) {
      if (!number.fits<T>()) refuse_number();
    }
    return number.as<T>();
  }

  // Total, like every expression: the body checks the length where it matters.
  template <class T>
  T item(int64_t index) const {
    index += index < 0 ? length : 0;
    return 0 <= index && index < length ? items[index].as<T>() : T{};
  }

  bool is_text(std::string_view value) const { return present && text == value; }
  bool is_integer(int64_t value) const { return present && number.i64 == value; }
  bool is_float(double value) const { return present && number.f64 == value; }

  [[noreturn]] void refuse_number() const;
  [[noreturn]] void refuse_choice(const char* allowed) const;
};

class Workspace;

// How a CUDA kernel tells a later one of the same call about a fault: it writes `serial` to `flag`.
struct Alarm {
  uint64_t* flag = nullptr;
  uint64_t serial = 0;
};

struct Call {
  const char* op = nullptr;
  // The dtype that every input has been promoted to.
  DType dtype = f32;
  const Argument* arguments = nullptr;
  // A result that is not wanted has no data.
  const Argument* results = nullptr;
  // Whether the results are new tensors, with nothing in them to lose.
  bool is_fresh = true;
  // On CUDA, whether a result goes over an input, whose values a fault must not destroy.
  bool is_in_place = false;
  // Whether torch has been told to use deterministic algorithms.
  bool is_deterministic = false;
  // How many calls of a shaped kernel it stands for. See Note [A batch of calls].
  int64_t batch = 1;
  // Whether a shaped kernel stores its residuals.
  bool is_saving = false;
  // With no elements, a call still runs the checks on its scalar arguments.
  int64_t count = 0;
  void* stream = nullptr;
  // A pointwise call over lists is a chain of its members, which share a dtype and the scalars.
  const Call* next = nullptr;
  int member = -1;
  // Whether such a call stops short of its first store, or on CUDA of its first launch.
  bool only_checks = false;
  // A shaped kernel has these instead of `dtype`, `results` and `count`. It may put a stand-in
  // here.
  mutable Workspace* tensors = nullptr;
  int variant = 0;
  // What the CUDA kernels have needed so far. See cuda/faults.h and cuda/alarm.h.
  mutable bool has_checks = false;
  mutable Alarm alarm;

  const Argument& operator[](int position) const { return arguments[position]; }

  template <class... DTypes>
  bool is(DTypes... dtypes) const {
    return ((dtype == dtypes) || ...);
  }

  template <class... Values>
  void require(bool condition, const char* message, Values... values) const {
    if (!condition) refuse(op, message, {Shown(values)...});
  }
};

using Kernel = void (*)(const Call&);

}  // namespace of
