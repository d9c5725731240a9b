// vmap of a shaped kernel. See Note [The batched op].
#include "runtime/torch/shaped/batched.h"

#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "runtime/core/batch.h"
#include "runtime/torch/layout.h"

namespace of {
namespace {

using c10::SymInt;

// The arguments of a call, in which those at `positions` have vmap's dimension first.
struct Batch {
  Stack arguments;
  c10::SmallVector<int, 4> positions;

  const Tensor& front() const { return arguments[positions[0]].toTensor(); }
  bool has(int position) const { return std::ranges::count(positions, position); }
};

Tensors results_of(const Overload& overload, Stack arguments) {
  const Frame own(overload, arguments);
  own.dispatch();
  Tensors results;
  for (int i = 0; i < overload.op.results; ++i)
    results.push_back(is_present(own.returned(i)) ? own.result(i) : Tensor());
  return results;
}

// Cuts each batched tensor into pieces, makes a call for each piece, and joins the results.
template <class Cut, class Run, class Join>
Tensors in_pieces(const Batch& batch, Cut cut, Run run, Join join) {
  Groups pieces, results;
  for (const int position : batch.positions)
    pieces.push_back(cut(batch.arguments[position].toTensor()));
  for (size_t number = 0; number < pieces[0].size(); ++number) {
    Batch piece = batch;
    for (size_t i = 0; i < pieces.size(); ++i)
      piece.arguments[batch.positions[i]] = pieces[i][number];
    const Tensors found = run(std::move(piece));
    results.resize(found.size());
    for (size_t i = 0; i < found.size(); ++i) results[i].push_back(found[i]);
  }
  Tensors joined;
  for (const Group& each : results) joined.push_back(each[0].defined() ? join(each) : Tensor());
  return joined;
}

// An empty batch has no member to take the results' shapes from.
Tensors call_for_none(const Overload& overload, Batch batch) {
  const at::Device device = batch.front().device();
  for (const int position : overload.op.operands) {
    replace_tensors(batch.arguments[position], [&](const Tensor& given) {
      return at::empty_symint(given.sym_sizes().slice(batch.has(position)),
                              given.options().device(at::kMeta));
    });
  }
  Tensors results = results_of(overload, std::move(batch.arguments));
  for (Tensor& result : results) {
    if (!result.defined()) continue;
    c10::SymDimVector sizes(result.sym_sizes());
    sizes.insert(sizes.begin(), 0);
    result = at::empty_symint(sizes, result.options().device(device));
  }
  return results;
}

Tensors call_for_each(const Overload& overload, const Batch& batch) {
  if (batch.front().size(0) == 0) return call_for_none(overload, batch);
  return in_pieces(
      batch, [](const Tensor& whole) { return whole.unbind(); },
      [&](Batch member) { return results_of(overload, std::move(member.arguments)); },
      [](const Group& members) { return at::stack(members); });
}

Tensors call_batched(const Overload& batched, Batch batch) {
  for (const int position : batched.op.operands) {
    if (batch.has(position)) continue;
    replace_tensors(batch.arguments[position], [](const Tensor& shared) {
      return shared.dim() ? shared.unsqueeze(0) : shared;
    });
  }
  return results_of(batched, std::move(batch.arguments));
}

// The batch of an outer vmap and that of `frame`, a call of a batched op, become one.
Tensors call_merged(const Frame& frame, Batch batch) {
  const SymInt outer = batch.front().sym_size(0), inner = batch_of(frame);
  for (const int position : frame.op.operands) {
    replace_tensors(batch.arguments[position], [&](const Tensor& given) {
      if (given.dim() == 0) return given;
      Tensor both = batch.has(position) ? given : given.unsqueeze(0);
      if (both.dim() == 1) both = both.unsqueeze(1);
      c10::SymDimVector sizes(both.sym_sizes());
      if (!is_same(sizes[0], 1) || !is_same(sizes[1], 1)) sizes[0] = outer, sizes[1] = inner;
      return both.expand_symint(sizes).flatten(0, 1);
    });
  }
  Tensors results = results_of(frame.overload, std::move(batch.arguments));
  for (Tensor& result : results) {
    if (result.defined()) result = result.unflatten_symint(0, {outer, inner});
  }
  return results;
}

// How many of vmap's members one call should take. Merging two batches copies each tensor that has
// only one of them, which for a large tensor costs more than the calls that it saves.
SymInt most_members(const Frame& frame, const Batch& batch) {
  if (!frame.op.is_batched) return kMaxBatch;
  const SymInt inner = batch_of(frame).max(1);
  SymInt copied = 1;
  for (const int position : frame.op.operands) {
    const Tensor* given = frame.tensor(position);
    if (!given) continue;
    const bool has_inner = given->dim() > 0 && !is_same(given->sym_size(0), 1);
    if (has_inner != batch.has(position))
      copied += has_inner ? given->sym_numel() : given->sym_numel() * inner;
  }
  const int64_t worth_a_call = batch.front().is_cpu() ? 1 << 15 : 1 << 21;
  if (TORCH_GUARD_OR_FALSE(copied.sym_gt(worth_a_call))) return 1;
  return (SymInt(kMaxBatch) / inner).min(SymInt(1 << 25) / copied).max(1);
}

bool is_subclass_or_functional(const Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has_any(c10::DispatchKeySet({Python, Functionalize}));
}

bool can_add_axis(const Frame& frame, const Batch& batch) {
  if (!frame.overload.batched) return false;
  // Subclasses know only the op itself, and only that has the twins that trace a write.
  const bool is_traced = c10::impl::TorchDispatchModeTLS::any_modes_set();
  if (is_traced && frame.overload.mode == Mode::mutating) return false;
  const bool is_sparse = frame.op.derivative && frame.op.derivative->may_be_sparse;
  return std::ranges::none_of(frame.op.operands, [&](int position) {
    if (!is_present(batch.arguments[position])) return false;
    const Tensor& given = batch.arguments[position].toTensor();
    // To a GPU, each member of a batch of the CPU's numbers is a number, but the batch is not.
    return (given.dim() > 0 && given.device() != batch.front().device()) ||
           (!is_traced && any_layer(given, is_subclass_or_functional)) ||
           (is_sparse && is_followed(given));
  });
}

}  // namespace

SymInt batch_of(const Frame& frame) {
  SymInt members = 1;
  for (const int position : frame.op.operands) {
    const Tensor* given = frame.tensor(position);
    if (!given || given->dim() == 0 || is_same(given->sym_size(0), 1)) continue;
    if (is_same(members, 1)) members = given->sym_size(0);
    TORCH_SYM_CHECK(given->sym_size(0).sym_eq(members), frame.op.name, ": ",
                    frame.overload.names[position], " has ", given->sym_size(0),
                    " members in a batch of ", members);
  }
  return members;
}

void run_kernel_batched(const Frame& frame, c10::DispatchKeySet keys) {
  namespace functorch = at::functorch;
  const int64_t level = vmap_level(frame);
  const auto is_batched = [&](const Tensor& t) { return functorch::isBatchedAtLevel(t, level); };
  const bool participates = frame.any_tensor(is_batched);
  const bool is_mutating = frame.overload.mode == Mode::mutating;
  if (participates && frame.overload.mode != Mode::functional && !is_mutating)
    return write_batched(frame, keys);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  if (!participates) return frame.dispatch();
  if (is_mutating) check_batched_writes(frame, level);

  Batch batch{frame.declared()};
  for (const int position : frame.op.operands) {
    if (!frame.any_at(position, is_batched)) continue;
    const auto [whole, axis] = functorch::unwrapTensorAtLevel(*frame.tensor(position), level);
    batch.arguments[position] = *axis == 0 ? whole : whole.movedim(*axis, 0);
    batch.positions.push_back(position);
  }
  const bool adds_axis = can_add_axis(frame, batch);
  const SymInt most = adds_axis ? most_members(frame, batch) : 0;
  const bool is_one_call = adds_axis && TORCH_GUARD_OR_TRUE(batch.front().sym_size(0).sym_le(most));

  // Several calls write to copies, so that the failure of a later one loses nothing. A merged batch
  // does too, as only a contiguous one is sure to merge in place.
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const int position : frame.targets()) {
    if (is_one_call && !frame.op.is_batched) break;
    const Tensor target = batch.arguments[position].toTensor();
    const auto format = adds_axis ? at::MemoryFormat::Contiguous : at::MemoryFormat::Preserve;
    batch.arguments[position] = copies.emplace_back(target, target.clone(format)).second;
  }

  const auto call = [&](Batch piece) {
    return frame.op.is_batched ? call_merged(frame, std::move(piece))
                               : call_batched(*frame.overload.batched, std::move(piece));
  };
  const auto split = [&](const Tensor& whole) { return whole.split_symint(most); };
  const auto join = [](const Group& pieces) { return at::cat(pieces); };
  Tensors results = is_one_call ? call(std::move(batch))
                    : adds_axis ? in_pieces(batch, split, call, join)
                                : call_for_each(frame.overload, batch);
  for (const auto& [target, copy] : copies) target.copy_(copy);
  for (Tensor& result : results) {
    if (result.defined()) result = functorch::makeBatched(result, std::optional<int64_t>(0), level);
  }
  frame.finish(std::move(results));
}

}  // namespace of
