// The formulas of a batched op, which are the op's own under vmap. See Note [The batched op].
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/cat.h>

#include "runtime/torch/layout.h"
#include "runtime/torch/shaped/batched.h"
#include "runtime/torch/unbroadcast.h"

namespace of {
namespace {

namespace functorch = at::functorch;

// Each member has a gradient of its own for a tensor that they share, until those are summed. No
// more of their elements than this exist at once.
constexpr int64_t kMostUnsummed = 1 << 24;

// While it lives, the thread is inside a vmap.
class VmapLevel {
 public:
  explicit VmapLevel(const c10::SymInt& members) {
    using c10::DispatchKey;
    // Tangents are found within a kernel of the innermost transform, which expects no other call
    // until that returns. So this goes back to how things stood where the kernel was called.
    if (!layers_.empty() &&
        c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerFrontMode)) {
      std::vector<functorch::DynamicLayer> idle = layers_;
      functorch::Interpreter& innermost = idle.back().interpreter();
      c10::impl::_force_tls_local_dispatch_key_set(innermost.getSavedLocalDispatchKeySet());
      innermost.clearSavedLocalDispatchKeySet();
      functorch::setDynamicLayerStack(idle);
    }
    level_ = functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, members,
                                                functorch::RandomnessType::Error);
  }
  VmapLevel(const VmapLevel&) = delete;
  ~VmapLevel() {
    functorch::popDynamicLayerAndDeleteMetadata();
    functorch::setDynamicLayerStack(layers_);
  }

  Tensor wrap(Tensor whole) const {
    // A saved tensor may be from a transform that has ended.
    while (functorch::isDeadTensorWrapper(whole)) whole = functorch::unwrapIfDead(whole);
    return functorch::makeBatched(whole, std::optional<int64_t>(0), level_);
  }

  Tensor unwrap(const Tensor& member) const {
    const auto [whole, axis] = functorch::unwrapTensorAtLevel(member, level_);
    return axis ? whole.movedim(*axis, 0) : whole.unsqueeze(0);
  }

 private:
  const std::vector<functorch::DynamicLayer> layers_ = functorch::getDynamicLayerStack();
  const c10::impl::ForceDispatchKeyGuard keys_{c10::impl::tls_local_dispatch_key_set()};
  int64_t level_;
};

bool is_shared(const Described& whole) { return whole.dim() == 0 || is_same(whole.sym_size(0), 1); }

class BatchedFormula {
 public:
  BatchedFormula(const Op& op, const Derivative::Formula& formula, const FormulaValues& values)
      : op_(op), formula_(formula), values_(values) {
    for (const std::vector<Described>& items : values.described) {
      if (!items.empty() && !is_shared(items[0])) members_ = items[0].sym_size(0);
    }
  }

  Groups run() const {
    c10::SymInt largest = 1;
    for (size_t i = 0; i < formula_.targets.size(); ++i) {
      if (target(i) && is_shared(*target(i))) largest = largest.max(target(i)->sym_numel());
    }
    const c10::SymInt most = (c10::SymInt(kMostUnsummed) / largest).max(1);
    // A trace from above autograd would not see the level begin and end.
    if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch)) return in_pieces(1);
    try {
      return in_pieces(most);
    } catch (const c10::Error&) {
      // vmap refuses some formulas, such as one that reads a number. Any other error comes again.
      return in_pieces(1);
    }
  }

 private:
  // Null if the tensor is None, or its gradient is not wanted.
  const Described* target(size_t i) const {
    const int position = formula_.targets[i];
    const bool is_wanted = position >= op_.arguments || values_.plain.back().toBoolList()[i];
    return is_wanted && !values_.described[position].empty() ? &values_.described[position][0]
                                                             : nullptr;
  }

  Groups in_pieces(const c10::SymInt& most) const {
    Groups found(formula_.targets.size());
    if (!is_same(most, 1) && TORCH_GUARD_OR_TRUE(members_.sym_le(most))) {
      add_piece(0, members_, found);
      return found;
    }
    const int64_t members = members_.guard_int(__FILE__, __LINE__);
    const int64_t step = most.guard_int(__FILE__, __LINE__);
    for (int64_t first = 0; first < members; first += step)
      add_piece(first, std::min(step, members - first), found);
    for (Group& pieces : found) {
      if (pieces.size() > 1) pieces = {at::cat(pieces)};
    }
    return found;
  }

  void add_piece(int64_t first, const c10::SymInt& count, Groups& found) const {
    const Group own = run_piece(first, count);
    for (size_t i = 0; i < own.size(); ++i) {
      if (!own[i].defined()) continue;
      c10::SymDimVector sizes(own[i].sym_sizes());
      sizes[0] = count;
      Tensor piece = own[i].expand_symint(sizes);
      if (is_shared(*target(i)) && !is_same(members_, 1)) {
        piece = unbroadcast(std::move(piece), unit_axes(target(i)->sym_sizes()));
        piece = piece.sum(0, /*keepdim=*/true, at::toOpMathType(piece.scalar_type()));
        found[i] = {found[i].empty() ? piece : found[i][0] + piece};
      } else {
        found[i].push_back(std::move(piece));
      }
    }
  }

  // For each target, what so many members give. Its first dimension may have to be broadcast.
  Group run_piece(int64_t first, const c10::SymInt& count) const {
    const bool is_alone = is_same(count, 1), is_all = is_same(count, members_);
    std::vector<std::vector<Described>> described = values_.described;
    std::vector<Tensor*> batched;
    for (std::vector<Described>& items : described) {
      for (Described& item : items) {
        const Described whole = std::move(item);
        item = Described(member_sizes(whole.sym_sizes()), whole.options());
        if (!whole.data.defined()) continue;
        item.data = whole.dim() == 0   ? whole.data
                    : is_shared(whole) ? whole.data.squeeze(0)
                    : is_alone         ? whole.data.select(0, first)
                    : is_all           ? whole.data
                                       : whole.data.narrow_symint(0, first, count);
        if (!is_shared(whole) && !is_alone) batched.push_back(&item.data);
      }
    }

    std::optional<VmapLevel> level;
    if (!is_alone) level.emplace(count);
    for (Tensor* data : batched) *data = level->wrap(*data);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Groups given =
        formula_.code(Values(op_.name, values_.plain.data(), described.data())).groups;
    Group found(given.size());
    for (size_t i = 0; i < given.size(); ++i) {
      if (!target(i)) continue;
      const Described& like = described[formula_.targets[i]][0];
      Tensor member = given[i].empty() ? Tensor() : given[i][0];
      if (!member.defined() && is_all) continue;
      if (!member.defined()) member = Described(like.sym_sizes(), like.options()).tensor();
      if (member.layout() != at::kStrided) member = member.to_dense();
      // Broadcasting lines up the last dimensions, and must leave the batch's alone.
      if (member.dim() < like.dim()) member = member.expand_symint(like.sym_sizes());
      if (member.dim() > like.dim() && formula_.targets[i] < op_.arguments)
        member = at::sum_to(unbroadcast(member, unit_axes(like.sym_sizes())), like.sym_sizes());
      found[i] = level ? level->unwrap(member) : member.unsqueeze(0);
    }
    return found;
  }

  const Op& op_;
  const Derivative::Formula& formula_;
  const FormulaValues& values_;
  c10::SymInt members_ = 1;
};

}  // namespace

Groups run_over_batch(const Op& op, const Derivative::Formula& formula,
                      const FormulaValues& values) {
  return BatchedFormula(op, formula, values).run();
}

}  // namespace of
