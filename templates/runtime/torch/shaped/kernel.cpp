// A call of a shaped kernel on the CPU, on CUDA or on meta tensors.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/where.h>

#include "runtime/torch/devices.h"
#include "runtime/torch/shaped/workspace.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

void prepare_targets(const Frame& frame, const Shapes& shapes) {
  if (frame.overload.mode == Mode::mutating) return check_written(frame);
  int slot = frame.op.arguments;
  for (const int position : frame.targets()) {
    const at::ScalarType type = scalar_type(shapes.slots()[slot].dtype);
    const at::ScalarType given = frame[position].toTensor().scalar_type();
    TORCH_CHECK(given == type, frame.op.name, ": ", frame.overload.names[position],
                " must have dtype ", dtype_name(type), ", as the result is, not ",
                dtype_name(given));
    prepare_target(frame, position, type, shapes.slots()[slot].sizes, shapes.strides(slot));
    ++slot;
  }
  for (const int position : frame.targets()) check_overlap(frame, position);
  if (frame.overload.mode != Mode::inplace) return;
  // Unlike a pointwise op, this one may read any element of one input for any of another.
  const Tensor& target = frame[frame.op.target].toTensor();
  for (const int position : frame.op.operands) {
    if (position != frame.op.target && frame.tensor(position) && !target.is_meta())
      at::assert_no_overlap(target, *frame.tensor(position));
  }
}

// Ends a call that has written arguments. A copy that a fault may have reached is not taken.
void finish_mutating(const Frame& frame, TensorWorkspace& workspace, const Call& call,
                     at::Device device) {
  Tensors results = workspace.finish();
  Tensor has_failed;
  if (workspace.writes_to_copies())
    has_failed = take_alarm(call, device, results);
  else
    spoil_if_alarmed(call, results);
  for (const int position : frame.targets()) {
    const Tensor &target = *frame.tensor(position), &copy = workspace.tensor(position);
    if (!target.is_same(copy))
      target.copy_(has_failed.defined() ? at::where(has_failed, target, copy) : copy);
  }
  frame.finish(std::move(results));
}

}  // namespace

void run_kernel(const Frame& frame, c10::DispatchKeySet keys) {
  supply_residuals(frame, keys);
  const OnDevice on(frame, keys);
  const at::Device device = on.device;
  Shapes shapes(frame);
  if (!shapes.unknowns()) prepare_targets(frame, shapes);

  TensorWorkspace workspace(frame, shapes, device);
  Call call{.op = frame.op.name, .arguments = shapes.arguments()};
  if (!device.is_meta() && shapes.batch() != 0) {
    call.batch = shapes.batch().expect_int();
    call.is_fresh = frame.overload.mode == Mode::functional;
    call.is_in_place = device.is_cuda() && overwrites_input(frame);
    call.is_saving = frame.overload.primal;
    call.tensors = &workspace;
    call.variant = shapes.variant();
    try {
      launch(frame.op.kernels, call, device);
    } catch (const Refusal& refusal) {
      // A check between two stages may have read a size from data, or follow a write.
      if (frame.op.waits || workspace.may_have_overwritten())
        throw std::runtime_error(refusal.what());
      throw;
    }
  }
  if (frame.overload.mode == Mode::mutating) return finish_mutating(frame, workspace, call, device);
  if (shapes.unknowns()) prepare_targets(frame, shapes);
  Tensors results = workspace.finish(), targets = frame.target_tensors();
  if (!call.is_in_place) spoil_if_alarmed(call, results);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!targets[i].is_same(results[i]) && !device.is_meta()) targets[i].copy_(results[i]);
  }
  frame.finish(std::move(targets.empty() ? results : targets));
}

}  // namespace of
