// Keeps the exit from waiting for the GPU while it unloads this library's kernels.
//
// CUDA's runtime and each file of kernels ask `atexit` to unload them. That waits for all that the
// device is doing, unless the driver has shut down first, which it has not if the library was
// loaded after CUDA was first used. So the library has an `atexit` of its own, whose handlers run
// last.

namespace {

struct Handler {
  void (*run)();
  const Handler* next;
};

const Handler* latest = nullptr;

[[gnu::destructor]] void run_handlers() {
  for (; latest; latest = latest->next) latest->run();
}

}  // namespace

extern "C" [[gnu::visibility("hidden")]] int atexit(void (*run)()) noexcept {
  Handler* handler = new Handler{run};
  handler->next = __atomic_exchange_n(&latest, handler, __ATOMIC_ACQ_REL);
  return 0;
}
