#include "runtime/torch/shaped/shapes.h"

#include <numeric>

#include "runtime/torch/layout.h"
#include "runtime/torch/shaped/batched.h"

namespace of {
namespace {

// The arguments, without settling the value of any that the shape function keeps symbolic.
Arguments unsettled_arguments(const Frame& frame) {
  if (frame.op.symbolic.empty()) return Arguments(frame);
  Stack values = frame.declared();
  for (const int position : frame.op.symbolic) {
    IValue& value = values[position];
    if (value.isSymInt()) value = 0;
    if (value.isSymIntList()) value = std::vector<int64_t>(value.toListRef().size());
  }
  return Arguments(frame.overload, values);
}

const c10::SymInt& size_along(const Slot& slot, const Slot::Axis& axis, int nth) {
  return slot.sizes[slot.dimensions[axis.first + nth]];
}

c10::SymDimVector sizes_along(const Slot& slot, const Slot::Axis& axis) {
  c10::SymDimVector sizes;
  for (int i = 0; i < axis.count; ++i) sizes.push_back(size_along(slot, axis, i));
  return sizes;
}

// Gives an axis its length, once its dimensions have theirs.
void measure(const Slot& slot, Slot::Axis& axis) {
  axis.size = 1;
  for (int i = 0; i < axis.count; ++i) axis.size *= size_along(slot, axis, i);
}

}  // namespace

std::string ShapeCall::text_of(const Size& size) { return c10::str(size.value); }

Shapes::Shapes(const Frame& frame, c10::SymIntArrayRef lengths)
    : frame_(frame), arguments_(unsettled_arguments(frame)), lengths_(lengths) {
  given_.resize(frame.op.arguments, at::ScalarType::Undefined);
  for (const int position : frame.op.operands) {
    if (const Tensor* tensor = frame.tensor(position)) given_[position] = tensor->scalar_type();
  }
  frame.op.shapes.run(*this);
  if (frame.op.is_batched) add_batch();
}

void Shapes::add_batch() {
  batch_ = batch_of(frame_);
  for (int position = 0; position < std::ssize(slots_); ++position) {
    Slot& slot = slots_[position];
    const int root = slot.base < 0 ? position : slot.base;
    const Tensor* given = root < frame_.op.arguments ? frame_.tensor(root) : nullptr;
    if (!slot.is_declared || (given && given->dim() == 0)) continue;
    slot.sizes.insert(slot.sizes.begin(), given ? given->sym_size(0) : batch_);
    for (int64_t& dimension : slot.dimensions) ++dimension;
    slot.dimensions.insert(slot.dimensions.begin(), 0);
    for (Slot::Axis& axis : slot.axes) ++axis.first;
  }
}

Size Shapes::unknown(int number) {
  unknowns_ = std::max(unknowns_, number + 1);
  return number < std::ssize(lengths_) ? Size(lengths_[number]) : Size();
}

void Shapes::settle(int position, c10::IntArrayRef sizes) {
  const auto axes = slots_[position].axes;
  for (size_t at = 0; at < axes.size(); ++at) {
    if (axes[at].size == sizes[at]) continue;
    for (Slot& slot : slots_) {
      if (&slot != &slots_[position] && slot.base != position) continue;
      slot.sizes[slot.dimensions[axes[at].first]] = slot.axes[at].size = sizes[at];
    }
  }
}

Size Shapes::symbol(int position) const {
  return frame_[position].isNone() ? Size() : Size(frame_[position].toSymInt());
}

Size Shapes::symbol(int position, int64_t item) const {
  const int64_t length = (*this)[position].length;
  item += item < 0 ? length : 0;
  return 0 <= item && item < length ? Size(frame_[position].toListRef()[item].toSymInt()) : Size();
}

bool Shapes::takes(int variant, DTypes dtypes) {
  int mismatch = frame_.op.arguments, count = frame_.op.arguments + frame_.op.results;
  DType wanted{};
  for (const auto& [slot, dtype] : dtypes) {
    if (slot < mismatch && given_[slot] != scalar_type(dtype)) mismatch = slot, wanted = dtype;
    count = std::max(count, slot + 1);
  }
  if (mismatch < frame_.op.arguments) {
    TORCH_CHECK(given_[mismatch] != at::ScalarType::Undefined, frame_.op.name, ": ",
                frame_.overload.names[mismatch], " must be a tensor, not None");
    if (mismatch > mismatch_) mismatch_ = mismatch, wanted_.clear();
    if (mismatch == mismatch_ && !std::ranges::count(wanted_, wanted)) wanted_.push_back(wanted);
    return false;
  }
  variant_ = variant;
  unknowns_ = 0;
  slots_.clear();
  groups_.clear();
  slots_.resize(count);
  for (const auto& [slot, dtype] : dtypes) slots_[slot].dtype = dtype;
  return true;
}

void Shapes::refuse_dtypes() const {
  const char* op = frame_.op.name;
  TORCH_INTERNAL_ASSERT(mismatch_ >= 0, "some variant takes each choice of static values");
  std::string taken, earlier;
  for (const DType dtype : wanted_)
    taken += (taken.empty() ? "" : ", ") + dtype_name(scalar_type(dtype));
  for (int position = 0; position < mismatch_; ++position) {
    if (const Tensor* tensor = frame_.tensor(position)) {
      earlier += c10::str(earlier.empty() ? ", where " : " and ", frame_.overload.names[position],
                          " is ", dtype_name(tensor->scalar_type()));
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, op, ": not implemented for ", frame_.overload.names[mismatch_],
                              " of ", dtype_name(frame_.tensor(mismatch_)->scalar_type()), earlier,
                              "; it takes ", taken);
}

void Shapes::refuse(const char* message, std::vector<std::string> values) const {
  TORCH_CHECK(false, frame_.op.name, ": ", filled_in(message, values));
}

const Shapes::Group* Shapes::known(const Declared& item) const {
  const bool is_known = item.group && *item.group < std::ssize(groups_) && groups_[*item.group];
  return is_known ? &*groups_[*item.group] : nullptr;
}

// Whether a pattern has one plain axis, which a 0-d tensor may stand in for.
bool Shapes::may_be_scalar(Pattern pattern) const {
  const auto has_axes = [&](auto& item) { return known(item) && !known(item)->sizes.empty(); };
  const auto is_from_scalar = [&](auto& item) {
    return known(item) && known(item)->is_from_scalar;
  };
  return std::ranges::count_if(pattern, [](auto& item) { return !item.group; }) == 1 &&
         std::ranges::none_of(pattern, has_axes) && std::ranges::any_of(pattern, is_from_scalar);
}

int64_t Shapes::dimension(const char* name, int64_t place, int64_t rank) const {
  TORCH_CHECK_INDEX(-rank <= place && place < rank, frame_.op.name, ": Dimension out of range for ",
                    name, " (expected to be in range of [", -rank, ", ", rank - 1, "], but got ",
                    place, ")");
  return place < 0 ? place + rank : place;
}

void Shapes::arrange(Slot& slot, const char* name, Pattern pattern, c10::IntArrayRef counts) const {
  const int64_t rank = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  c10::DimVector placed;
  for (const Declared& item : pattern) {
    if (!item.place) continue;
    const int64_t at = dimension(name, *item.place, std::max<int64_t>(rank, 1));
    TORCH_CHECK(!std::ranges::count(placed, at), frame_.op.name, ": dimension ", at, " of ", name,
                " is named twice");
    placed.push_back(at);
  }
  int64_t next = 0, next_placed = 0;
  for (const Declared& item : pattern) {
    const int count = counts[slot.axes.size()];
    slot.axes.push_back({int(slot.dimensions.size()), count, 1});
    for (int i = 0; i < count; ++i) {
      while (std::ranges::count(placed, next)) ++next;
      slot.dimensions.push_back(item.place ? placed[next_placed++] : next++);
    }
  }
  slot.is_declared = true;
}

void Shapes::match(int position, const char* name, Pattern pattern, const char* text) {
  c10::SymIntArrayRef sizes = frame_.tensor(position)->sym_sizes();
  if (frame_.op.is_batched) sizes = member_sizes(sizes);
  const int64_t rank = sizes.size();
  const Declared* placed = std::ranges::find_if(pattern, [](auto& item) { return !!item.place; });
  const auto is_new = [&](const Declared& item) { return item.group && !known(item); };
  c10::DimVector counts;
  for (const Declared& item : pattern)
    counts.push_back(!item.group ? 1 : known(item) ? known(item)->sizes.size() : 0);
  const int64_t fixed = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  const bool is_scalar =
      rank == 0 && (may_be_scalar(pattern) || (fixed == 1 && placed != pattern.end()));
  const Declared* first_new = std::ranges::find_if(pattern, is_new);
  const bool has_new = first_new != pattern.end();
  TORCH_CHECK(is_scalar || rank == fixed || (has_new && rank > fixed), frame_.op.name, ": ", name,
              " must have shape ", text, ", which is ", has_new ? "at least " : "", fixed,
              "-D, but it is ", rank, "-D with shape ", sizes);

  if (is_scalar) {
    std::ranges::fill(counts, 0);
  } else if (has_new) {
    const int64_t spare = rank - fixed;
    int64_t& first_count = counts[first_new - pattern.begin()] = spare;
    // Two new groups meet at the placed axis.
    if (const Declared* second = std::find_if(first_new + 1, pattern.end(), is_new);
        second != pattern.end()) {
      const Declared* split = std::find_if(first_new, second, [](auto& i) { return !!i.place; });
      const int64_t place = *(split == second ? placed : split)->place;
      first_count = 0;
      first_count = dimension(name, place, rank) -
                    std::accumulate(counts.begin(), counts.begin() + (split - pattern.begin()), 0);
      TORCH_CHECK_INDEX(0 <= first_count && first_count <= spare, frame_.op.name, ": ", name,
                        " must have shape ", text, ", which dimension ", place,
                        " leaves no room for in ", sizes);
      counts[second - pattern.begin()] = spare - first_count;
    }
  }

  Slot& slot = slots_[position];
  slot.sizes.assign(sizes.begin(), sizes.end());
  arrange(slot, name, pattern, counts);
  for (const Declared& item : pattern) {
    Slot::Axis& axis = slot.axes[&item - pattern.begin()];
    measure(slot, axis);
    if (const Group* group = known(item)) {
      for (int i = 0; i < axis.count; ++i) {
        TORCH_SYM_CHECK(size_along(slot, axis, i).sym_eq(group->sizes[i]), frame_.op.name, ": ",
                        name, " must have shape ", text, " with sizes ",
                        c10::SymIntArrayRef(group->sizes), " where it shares axes with ",
                        group->giver, ", but its shape is ", sizes);
      }
    } else if (item.group) {
      groups_.resize(std::max<size_t>(groups_.size(), *item.group + 1));
      groups_[*item.group] = Group{sizes_along(slot, axis), name, is_scalar};
    }
  }
}

void Shapes::create(int position, const char* name, Pattern pattern, int like) {
  c10::DimVector counts;
  for (const Declared& item : pattern) {
    const bool is_dropped = !item.group && may_be_scalar(pattern) && is_same(item.size.value, 1);
    counts.push_back(item.group ? known(item)->sizes.size() : !is_dropped);
  }
  Slot& slot = slots_[position];
  slot.like = like;
  arrange(slot, name, pattern, counts);
  slot.sizes.resize(slot.dimensions.size());
  for (const Declared& item : pattern) {
    Slot::Axis& axis = slot.axes[&item - pattern.begin()];
    for (int i = 0; i < axis.count; ++i)
      slot.sizes[slot.dimensions[axis.first + i]] =
          item.group ? known(item)->sizes[i] : item.size.value;
    measure(slot, axis);
  }
}

void Shapes::subview(int position, const char* name, Pattern pattern, int base) {
  slots_.resize(std::max<size_t>(slots_.size(), position + 1));
  Slot& slot = slots_[position] = slots_[base];
  slot.base = base;
  for (const Declared& item : pattern) {
    if (!item.group) continue;
    Slot::Axis& axis = slot.axes[&item - pattern.begin()];
    const c10::SymDimVector whole = sizes_along(slot, axis), &part = known(item)->sizes;
    c10::SymBool fits = whole.size() == part.size();
    for (size_t i = 0; i < std::min(whole.size(), part.size()); ++i) {
      fits = fits.sym_and(part[i].sym_le(whole[i]));
      slot.sizes[slot.dimensions[axis.first + i]] = part[i];
    }
    TORCH_SYM_CHECK(fits, frame_.op.name, ": sizes ", c10::SymIntArrayRef(part), " of ",
                    known(item)->giver, " must fit within sizes ", c10::SymIntArrayRef(whole),
                    " of ", name);
    measure(slot, axis);
  }
}

Truth Shapes::within(int inner, int outer) const {
  const c10::SymDimVector &part = groups_[inner]->sizes, &whole = groups_[outer]->sizes;
  if (part.size() != whole.size()) return false;
  c10::SymBool fits = true;
  for (size_t i = 0; i < part.size(); ++i) fits = fits.sym_and(part[i].sym_le(whole[i]));
  return fits;
}

c10::SymDimVector Shapes::strides(int position) const {
  const Slot& slot = slots_[position];
  const Tensor* like = slot.like >= 0 ? frame_.tensor(slot.like) : nullptr;
  if (!frame_.op.is_batched || !like || like->dim() == 0 || is_same(batch_, 0))
    return strides_like(like, slot.sizes);
  // The members lie apart, each as it would on its own.
  const Tensor first = like->select(0, 0);
  const c10::SymIntArrayRef sizes = member_sizes(slot.sizes);
  c10::SymDimVector found = strides_like(&first, sizes);
  found.insert(found.begin(), c10::multiply_integers(sizes));
  return found;
}

}  // namespace of
