// Runs a block's threads as fibers. Each runs alone until it has to wait, and they take their turns
// in a shuffled order, so a missing barrier gives a wrong result.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulated {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 1 << 18, kSharedBytes = 48 << 10;
// What a shuffle reads from a thread that takes no part, and what shared memory starts with.
constexpr uint64_t kGarbage = 0x7f7f7f7f7f7f7f7f;

struct Fiber {
  enum { kReady, kAtBlock, kAtWarp, kDone } state;
  std::unique_ptr<char[]> stack;
  jmp_buf place;
  unsigned mask;
  uint64_t brought, of_warp[kWarp];
};

Fiber fibers[kMostThreads];
jmp_buf scheduler;
const std::function<void()>* running;
uint64_t of_block[kMostThreads];
alignas(16) char shared[kSharedBytes];

void pause(Fiber& fiber) {
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void serve() {
  for (Fiber& fiber = fibers[threadIdx.x];; pause(fiber)) {
    (*running)();
    fiber.state = Fiber::kDone;
  }
}

// Unlike swapcontext, a jump makes no system call, so a context serves only to start a fiber.
[[gnu::noinline]] void resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.place, 1);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

// Lets the threads of one mask go on, if all have come, and lists them.
void release_warp(unsigned thread, std::vector<unsigned>& ready) {
  const unsigned first = thread / kWarp * kWarp, mask = fibers[thread].mask;
  uint64_t brought[kWarp];
  std::vector<unsigned> met;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const Fiber& peer = fibers[first + lane];
    brought[lane] = kGarbage;
    if (!(mask >> lane & 1) || first + lane >= blockDim.x || peer.state == Fiber::kDone) continue;
    if (peer.state != Fiber::kAtWarp || peer.mask != mask) return;
    brought[lane] = peer.brought;
    met.push_back(first + lane);
  }
  for (const unsigned peer : met) {
    std::ranges::copy(brought, fibers[peer].of_warp);
    fibers[peer].state = Fiber::kReady;
    ready.push_back(peer);
  }
}

void run_block(std::minstd_rand& random) {
  std::vector<unsigned> all(blockDim.x), ready;
  std::iota(all.begin(), all.end(), 0);
  const auto count = [&](int state) {
    return std::ranges::count(all, state, [](unsigned thread) { return fibers[thread].state; });
  };
  do {
    for (const unsigned thread : all) {
      of_block[thread] = fibers[thread].brought;
      fibers[thread].state = Fiber::kReady;
    }
    std::ranges::shuffle(ready = all, random);
    // A warp that has met goes on at once, and so runs far ahead of the others.
    while (!ready.empty()) {
      const unsigned thread = ready.back();
      ready.pop_back();
      resume(thread);
      const size_t others = ready.size();
      if (fibers[thread].state == Fiber::kAtWarp) release_warp(thread, ready);
      for (unsigned peer = 0; ready.empty() && peer < blockDim.x; ++peer) {
        if (fibers[peer].state == Fiber::kAtWarp) release_warp(peer, ready);
      }
      std::shuffle(ready.begin() + others, ready.end(), random);
    }
  } while (count(Fiber::kAtBlock) == blockDim.x);
  if (count(Fiber::kDone) == blockDim.x) return;
  for (Fiber& fiber : fibers) fiber.stack.reset();
  throw std::runtime_error("only some of a block's threads have reached a barrier or a shuffle");
}

}  // namespace

void run(dim3 grid, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  const unsigned blocks = grid.y > 65535 ? 0 : grid.x * grid.y;
  if (blocks == 0 || threads == 0 || threads > kMostThreads || shared_bytes > kSharedBytes)
    throw std::runtime_error("CUDA would refuse this launch's configuration");
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  // Each launch has other orders, so a result that depends on them varies.
  static std::minstd_rand random;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  gridDim = grid, blockDim = threads, running = &kernel;
  for (const unsigned block : order) {
    blockIdx = {block % grid.x, block / grid.x};
    const of::AsMember member(blockIdx.y);
    std::memset(shared, uint8_t(kGarbage), shared_bytes);
    run_block(random);
  }
}

const uint64_t* meet_block(uint64_t brought) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = Fiber::kAtBlock, fiber.brought = brought;
  return pause(fiber), of_block;
}

const uint64_t* meet_warp(unsigned mask, uint64_t brought) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = Fiber::kAtWarp, fiber.mask = mask, fiber.brought = brought;
  return pause(fiber), fiber.of_warp;
}

void* shared_memory() { return shared; }

}  // namespace simulated
