// The entries of a shaped kernel's table of variants.
//
// A build on demand compiles one variant at a time, by defining OF_ONLY_VARIANT as its number. No
// other header may include this one: a precompiled header cannot depend on that macro.
#pragma once

#if defined(OF_ONLY_VARIANT)
// A template that is named only in a discarded statement is not instantiated.
#define OF_VARIANT(number, ...)                                  \
  []() -> of::Kernel {                                           \
    if constexpr (number == OF_ONLY_VARIANT) return __VA_ARGS__; \
    return nullptr;                                              \
  }()
#else
#define OF_VARIANT(number, ...) __VA_ARGS__
#endif
