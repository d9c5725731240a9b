// Routes calls of ATen's ops to the ops that replace them.
//
// Each takes over two keys for a device. With the backend's alone, torch's autograd kernel would
// pair our forward with its own backward; with autograd's alone, inference mode would pass us by.
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>

#include "runtime/torch/registry.h"

namespace of {
struct Internals;
}

// torch's own way to get a kernel, getComputedKernelForDispatchKey, adds to a list that never
// shrinks: some kilobytes for each block. This class is a friend of the handle, and adds nothing.
template <>
class c10::TypedOperatorHandle<of::Internals> {
 public:
  static KernelFunction kernel_of(const OperatorHandle& handle, DispatchKey key) {
    return handle.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};

namespace of {
namespace {

using c10::DispatchKey;

// In any thread.
std::atomic<int> open_blocks = 0, strict_blocks = 0;
// While a checkpoint recomputes what torch's own ops have run.
thread_local bool is_suspended = false;

bool is_on() { return open_blocks > 0 && !is_suspended; }

// The ops whose calls this thread is within. A body may call the op that it replaces, and a call
// that was left to torch at one key must be left at the next.
thread_local std::vector<const Op*> entered;

// Python's, from overriding.py.
std::atomic<bool (*)(PyObject* tensor)> is_traced = nullptr;
std::atomic<void (*)(const char* op, const char* reason)> note_fallback = nullptr;

// Why no op takes a tensor, or null.
const char* why_foreign(const Tensor& tensor) {
  if (tensor.is_complex()) return "a tensor is complex";
  if (tensor.layout() != at::kStrided || tensor.is_nested()) return "a tensor is sparse or nested";
  if (!tensor.key_set().has(DispatchKey::Python)) return nullptr;
  PyObject* const object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object && is_traced.load()(object) ? nullptr : "a tensor is of a subclass";
}

// Grows with each write to a call's targets.
int64_t version_of_targets(const Frame& frame) {
  int64_t total = 0;
  for (const Tensor& target : frame.target_tensors())
    total += target.is_inference() ? 0 : target._version();
  return total;
}

class Replacement {
 public:
  Replacement(const Overload& ours, c10::KernelFunction theirs)
      : ours_(ours), theirs_(std::move(theirs)) {}

  void call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) const {
    // Another library's block may outlast ours, and still hand on to this what it does not take.
    // An exported program keeps torch's ops, since it may run where the library is not.
    const bool is_offered = is_on() && !std::ranges::count(entered, &ours_.op) && !is_exporting();
    entered.push_back(&ours_.op);
    const auto leave = c10::make_scope_exit([] { entered.pop_back(); });
    if (!is_offered) return theirs_.callBoxed(handle, keys, &stack);
    const std::optional<std::string> refusal = offer(stack);
    if (!refusal) return;
    const std::string name = c10::toString(handle.operator_name());
    TORCH_CHECK(strict_blocks == 0, "override(strict=True) does not leave ", name,
                " to torch, and ", library_name(), " refuses it: ", *refusal);
    theirs_.callBoxed(handle, keys, &stack);
    // A call that torch refuses too has run nowhere.
    note_fallback.load()(name.c_str(), refusal->c_str());
  }

 private:
  // Makes the call, or says why the op refuses its arguments.
  std::optional<std::string> offer(Stack& stack) const {
    const Frame frame(ours_, stack);
    const char* foreign = nullptr;
    if (frame.any_tensor([&](const Tensor& t) { return (foreign = why_foreign(t)) != nullptr; }))
      return foreign;
    Stack values(stack.end() - ours_.handle.schema().arguments().size(), stack.end());
    const int64_t version = version_of_targets(frame), failures = handwritten_failures;
    // A composite may fail after a write, which an inference tensor has no version to show.
    std::vector<std::pair<Tensor, Tensor>> backups;
    for (const Tensor& target : frame.target_tensors()) {
      if (ours_.mode == Mode::mutating && ours_.op.body == Body::composite && target.is_inference())
        backups.emplace_back(target, target.clone());
    }
    const auto restore = [&] {
      for (const auto& [target, backup] : backups) target.resize_as_(backup).copy_(backup);
    };
    try {
      ours_.handle.callBoxed(values);
    } catch (const Refusal& refusal) {
      if (version_of_targets(frame) != version) throw;
      return restore(), refusal.what();
    } catch (const c10::OutOfMemoryError&) {
      // Whose kernel runs, and so the result, must not depend on the state of the device.
      throw;
    } catch (const c10::AcceleratorError&) {
      throw;
    } catch (const c10::Error& error) {
      // A generated kernel's bad data is no c10::Error. After a write, torch would repeat it.
      if (handwritten_failures != failures || version_of_targets(frame) != version) throw;
      return restore(), error.what_without_backtrace();
    }
    frame.finish_with(std::move(values));
    return std::nullopt;
  }

  const Overload& ours_;
  const c10::KernelFunction theirs_;
};

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool are_alike(const c10::FunctionSchema& ours, const c10::FunctionSchema& theirs) {
  const auto is_same_type = [](const c10::Argument& a, const c10::Argument& b) {
    return *a.type() == *b.type() && is_written(a) == is_written(b);
  };
  const auto is_same = [&](const c10::Argument& a, const c10::Argument& b) {
    return is_same_type(a, b) && (is_written(a) || a.name() == b.name());
  };
  return std::ranges::equal(ours.arguments(), theirs.arguments(), is_same) &&
         std::ranges::equal(ours.returns(), theirs.returns(), is_same_type);
}

void replace(torch::Library& library, const Overload& ours, const c10::OperatorHandle& theirs) {
  // All of torch's kernels are found first, since one key's may follow from another's.
  std::vector<std::pair<DispatchKey, c10::KernelFunction>> kernels;
  for (const DispatchKey key :
       {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    if (theirs.hasComputedKernelForDispatchKey(key))
      kernels.emplace_back(key, c10::TypedOperatorHandle<Internals>::kernel_of(theirs, key));
  }
  for (auto& [key, kernel] : kernels) {
    const auto replacement = std::make_shared<Replacement>(ours, std::move(kernel));
    const auto call = [replacement](const auto& handle, c10::DispatchKeySet keys, Stack& stack) {
      // The dispatcher frees a kernel when the block ends, even if some thread is still in it.
      std::shared_ptr(replacement)->call(handle, keys, stack);
    };
    library.impl(c10::toString(theirs.operator_name()).c_str(), torch::dispatch(key, boxed(call)));
  }
}

// The dispatcher warns of every kernel that takes another's place.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Destroying the result puts torch's kernels back.
std::unique_ptr<torch::Library> replace_all() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", std::nullopt,
                                                  __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const std::vector<c10::OperatorName> names = dispatcher.getAllOpNames();
  for (const Overload* ours : defined_overloads()) {
    if (!ours->op.replaces || ours->is_backward) continue;
    const std::string wanted =
        c10::str("aten::", ours->op.replaces, ours->mode == Mode::inplace ? "_" : "");
    for (const c10::OperatorName& name : names) {
      const auto theirs = name.name == wanted ? dispatcher.findSchema(name) : std::nullopt;
      if (theirs && are_alike(ours->handle.schema(), theirs->schema()))
        replace(*library, *ours, *theirs);
    }
  }
  return library;
}

}  // namespace
}  // namespace of

extern "C" OF_EXPORT void opforge_set_override_hooks(bool (*is_traced)(PyObject*),
                                                     void (*note)(const char*, const char*)) {
  of::is_traced = is_traced;
  of::note_fallback = note;
}

extern "C" OF_EXPORT int opforge_open_blocks() { return of::open_blocks; }

extern "C" OF_EXPORT int opforge_strict_blocks() { return of::strict_blocks; }

extern "C" OF_EXPORT int opforge_is_on() { return of::is_on(); }

// Returns what held before.
extern "C" OF_EXPORT bool opforge_suspend(bool is_suspended) {
  return std::exchange(of::is_suspended, is_suspended);
}

// Enters or leaves a block. Returns what went wrong, or an empty text.
extern "C" OF_EXPORT const char* opforge_override(bool is_entering, bool is_strict) {
  static std::mutex mutex;
  // Never destroyed, since the dispatcher may be gone by then.
  static auto& library = *new std::unique_ptr<torch::Library>();
  return of::error_of([&] {
    const std::lock_guard lock(mutex);
    if (is_entering && of::open_blocks == 0) library = of::replace_all();
    of::open_blocks += is_entering ? 1 : -1;
    if (is_strict) of::strict_blocks += is_entering ? 1 : -1;
    if (of::open_blocks == 0) library.reset();
    return "";
  });
}
