// Lets test_fault_collection.py launch work on the mock's GPUs, and collect its faults.
#include "runtime/core/errors.cpp"
#include "runtime/cuda/faults.cu"

namespace {

cudaStream_t current = nullptr;

void record_fault(of::cuda::FaultRecord* record) {
  *record = {of::cuda::FaultRecord::kWritten, "take", "bad index"};
}

}  // namespace

extern "C" {

void use(int device, int stream) {
  cudaSetDevice(device);
  current = reinterpret_cast<cudaStream_t>(intptr_t{stream});
}

void set_capturing(int is_capturing) { mock::stream(current).is_capturing = is_capturing; }

// Some calls of an op that can fail, the last of which may be faulty.
void call(int count, int steps, int is_faulty) {
  while (count--) {
    const of::Call call{.op = "take", .stream = current};
    of::cuda::FaultRecord* record = of::cuda::fault_record(call);
    const bool fails = is_faulty && count == 0;
    if (!mock::stream(current).is_capturing)
      mock::stream(current).queue.push_back(
          {steps, [=] { fails ? record_fault(record) : void(); }});
    of::cuda::watch(call);
  }
}

void replay_faulty_graph(int steps) {
  of::cuda::FaultRecord* record = of::cuda::fault_record({});
  mock::stream(current).queue.push_back({steps, [=] { record_fault(record); }});
}

void start_endless_work() { mock::stream(current).queue.push_back({mock::kEndless}); }
void finish_stream() { cudaStreamSynchronize(current); }

const char* collect(int wait) {
  static std::string fault;
  fault = of::cuda::take_fault(wait, [](int) { return current; });
  return fault.c_str();
}

int current_device() { return mock::device; }
int contexts() { return mock::contexts; }
int cuda_calls() { return mock::calls; }
int events_recorded() { return mock::events_recorded; }
}
