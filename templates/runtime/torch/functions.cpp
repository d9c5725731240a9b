#include "runtime/torch/functions.h"

#include <ATen/Version.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

#include "runtime/torch/registry.h"

namespace of {
namespace {

// From Python, in a build on demand. It compiles one variant of a function of a folder of csrc/,
// and replies with the binary's path, or else with what went wrong.
using Reply = void (*)(std::string* place, const char* text);
using Compile = bool (*)(const char* folder, const char* name, int variant, Reply reply,
                         std::string* place);
std::atomic<Compile> compile_function = nullptr;

void* cpu_kernels = nullptr;
std::string why_no_cpu_kernels;

struct Convention {
  const char* folder;
  // What follows the library's name in the namespace.
  const char* space;
  // The parameter's type, as the Itanium C++ ABI mangles it.
  const char* parameter;
};

// In the order of Role.
constexpr Convention kConventions[] = {
    {"cpu", "_cpu", "RKN2of4CallE"},
    {"cuda", "_cuda", "RKN2of4CallE"},
    {"torch", "_formulas", "RN2of10TensorCallE"},
    {"torch", "_formulas", "RKN2of6ValuesE"},
};

// Nothing here throws a c10::Error, which override() would take for a refusal and hide.
void* open_binary(const std::string& path) {
  void* binary = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!binary) fail(library_name(), dlerror());
  return binary;
}

void* binary_with(const char* folder, const char* name, int variant) {
  const Compile compile = compile_function;
  if (!compile) {
    if (!cpu_kernels) fail(library_name(), why_no_cpu_kernels);
    return cpu_kernels;
  }
  std::string answer;
  const Reply reply = [](std::string* place, const char* text) { *place = text; };
  if (!compile(folder, name, variant, reply, &answer))
    fail(library_name(), c10::str("cannot compile ", name, " for its first call: ", answer));
  return open_binary(answer);
}

void* find_function(Role role, const char* name, int variant) {
  const auto& [folder, suffix, parameter] = kConventions[static_cast<int>(role)];
  const std::string space = c10::str(library_name(), suffix);
  const std::string symbol =
      c10::str("_ZN", space.size(), space, std::strlen(name), name, "E", parameter);
  void* function = dlsym(binary_with(folder, name, variant), symbol.c_str());
  if (!function) fail(library_name(), c10::str("its binaries lack ", space, "::", name));
  return function;
}

// The glue's own path, through any symbolic link, and without `.so`.
std::string own_stem() {
  Dl_info glue{};
  dladdr(&cpu_kernels, &glue);
  char resolved[PATH_MAX];
  const std::string path = realpath(glue.dli_fname, resolved) ? resolved : glue.dli_fname;
  return path.substr(0, path.rfind(".so"));
}

}  // namespace

void load_cpu_kernels() {
  const std::string stem = own_stem(), allowed = at::get_cpu_capability();
  const char* const suffixes[] = {"_avx512.so", "_avx2.so", "_default.so"};
  const int widest = allowed == "AVX512" ? 0 : allowed == "AVX2" ? 1 : 2;
  for (int i = widest; i < std::ssize(suffixes) && !cpu_kernels; ++i) {
    const std::string path = stem + suffixes[i];
    if (access(path.c_str(), F_OK) == 0) cpu_kernels = open_binary(path);
  }
  why_no_cpu_kernels = c10::str("the CPU kernels, ", stem, suffixes[widest],
                                ", are missing; `opforge build` on this machine makes them");
}

void* Addresses::find(Role role, const char* name, int variant) {
  std::atomic_ref first(first_);
  for (const Entry* entry = first.load(); entry; entry = entry->next) {
    if (entry->variant == variant) return entry->address;
  }
  // Threads that race here find the same address. An entry lasts as long as the process.
  auto* entry = new Entry{variant, find_function(role, name, variant), first.load()};
  while (!first.compare_exchange_weak(entry->next, entry)) {
  }
  return entry->address;
}

extern "C" OF_EXPORT void opforge_set_compile(Compile function) { compile_function = function; }

}  // namespace of
