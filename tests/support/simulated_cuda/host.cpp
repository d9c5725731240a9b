// In place of faults.cu, alarm.cu and launch.cu. A fault raises after its launch, as it does under
// CUDA_LAUNCH_BLOCKING=1.
#include "runtime/cuda/alarm.h"
#include "runtime/cuda/launch.cuh"

namespace of::cuda {
namespace {

FaultRecord record;

}  // namespace

bool can_start_early() { return false; }
int current_device(const char*) { return 0; }
FaultRecord* fault_record(const Call&) { return &record; }
Alarm alarm_of(const Call&) { return {}; }
int64_t fetch(const Call&, const int64_t* number) { return *number; }

void check_status(const char*, int) {
  if (std::exchange(record.state, FaultRecord::kEmpty) == FaultRecord::kWritten)
    fail(record.op, describe_fault(record.message, record.count, record.names, record.values));
}

}  // namespace of::cuda
