// Lets one program serve a built-in operator at any rank, over any axes and with any integers.
//
// The program takes tensors of one fixed rank. Each of the caller's is viewed as that: its axes
// are moved to where the program has them, and dimensions of size 1 fill what is left. Integers
// reach the program as the sizes of one more input. build/forms.py writes the tables.
#pragma once
#include "program.h"
#include "signatures.h"

namespace opsmith {

// Some of the caller's dimensions, or the items of a list. They go to the last of `slots` places.
struct Group {
  enum Length : u8 { kOne, kFree, kOther, kAxes, kKept, kListed, kLengths };
  enum Flag : u8 {
    kElastic = 1,    // it takes what the others leave, which sets that length
    kStretches = 2,  // it broadcasts
    kAtAxes = 4,     // the caller has it at the axes,
    kSpliced = 8,    // or in a row from the first axis
  };
  u8 length, slots, flags;
  u8 symbol;  // of its first slot. Dimensions with one symbol have one size.
};

// What to do with one item of a call. A form lists them in the order in which they can be done.
struct Role {
  enum Kind : u8 { kAxis, kFixedAxis, kAxes, kKeep, kIntegers, kTensor };
  u8 kind, item, count;
  u8 value;  // a fixed axis, the rules of the axes, or what fills the slots that a list leaves
  const Group* groups;
};

struct Arrangement {
  enum Rule : u8 {
    kAllIfNone = 1,
    kAllIfEmpty = 2,
    kAddsAxis = 4,  // the axes are among the result's dimensions
    kTakesScalars = 8,
    kSwaps = 16,      // all the axes, with the two that are given exchanged
    kSpans = 32,      // from the first that is given to the second
    kUnitsOnly = 64,  // those of size 1
    kSplicesFirst = 128,
  };
  const Role *inputs, *outputs;
  // Each gives a size that depends on the data, which is then one more integer.
  const Signature* finders;
  int input_count, finder_count;
};

class Viewer {
 public:
  // Replaces the inputs in `arrays` with their views. Returns why the call does not fit, or null.
  const char* arrange(const Signature& signature, const Items& items, Array* arrays) {
    form_ = signature.form;
    for (int& length : lengths_) length = 0;
    for (i64& size : sizes_) size = 1;
    lengths_[Group::kOne] = 1;
    axes_[0] = axes_[1] = axis_count_ = splice_ = has_axes_ = 0;
    Array& integers = arrays[signature.inputs - 1] = {(char*)this, 0, 1, integers_, kNoStrides};
    const Role* end = form_->inputs + form_->input_count;
    for (const Role* role = form_->inputs; role < end; role++) {
      const Argument& given = items.given(role->item);
      const int input = signature.expected[role->item].input;
      if (role->kind == Role::kAxis) add_axes(given);
      if (role->kind == Role::kFixedAxis) add_axes({UPPER(INT), nullptr, role->value});
      if (role->kind == Role::kKeep) lengths_[Group::kKept] = given.integer ? axis_count_ : 0;
      if (role->kind == Role::kAxes && !settle_axes(role->value, arrays[input]))
        return "a dimension is out of range or is given twice";
      if (role->kind == Role::kIntegers && !add_integers(*role, given, integers.rank))
        return "a list has another length";
      if (role->kind == Role::kTensor && !view_input(*role, arrays[input], views_[input]))
        return "a tensor has another rank";
    }
    for (const Role* role = form_->inputs; role < end; role++)
      if (role->kind == Role::kTensor) stretch(*role, views_[signature.expected[role->item].input]);
    return nullptr;
  }

  // Where a finder puts its size.
  i64* integer(int index) { return integers_ + index; }

  // The shape that the caller sees, for one that the program gives. False if there is none.
  bool unfold(int index, const Output& wanted, Output& real) {
    real.rank = rank_of(form_->outputs[index], lengths_);
    if (!lay_out(form_->outputs[index], lengths_, real.rank)) return false;
    for (int d = 0; d < real.rank; d++) real.shape[d] = 1;
    for (int s = 0; s < slots_; s++) {
      if (places_[s] >= 0) real.shape[places_[s]] = wanted.shape[s];
      else if (wanted.shape[s] != 1) return false;
    }
    return true;
  }

  // Views the caller's array for the result that `unfold` last saw. `index` counts the inputs too.
  void fold(int index, Array& array) { fill(array, views_[index]); }

 private:
  static constexpr int kMost = UPPER(MAX_RANK);
  static constexpr i64 kNoStrides[kMost] = {};

  struct View {
    i64 shape[kMost], strides[kMost];
  };

  static const i64* items_of(const Argument& given, i64& count) {
    count = given.kind == UPPER(INTS) ? given.integer : given.kind == UPPER(INT);
    return given.kind == UPPER(INTS) ? (const i64*)given.pointer : &given.integer;
  }

  void add_axes(const Argument& given) {
    i64 count;
    const i64* items = items_of(given, count);
    has_axes_ = given.kind != UPPER(NONE);
    for (int i = 0; i < count && axis_count_ <= kMost + 1; i++) axes_[axis_count_++] = items[i];
  }

  bool settle_axes(int rules, const Array& lead) {
    const int rank = lead.rank + !!(rules & Arrangement::kAddsAxis);
    const int reach = rank ? rank : !!(rules & Arrangement::kTakesScalars);
    u64 seen = 0;
    for (int i = 0; i < axis_count_; i++) {
      if (axes_[i] < -reach || axes_[i] >= reach) return false;
      if (axes_[i] < 0) axes_[i] += reach;
      if (seen >> axes_[i] & 1 && !(rules & (Arrangement::kSwaps | Arrangement::kSpans)))
        return false;
      seen |= 1ull << axes_[i];
    }
    const int a = axes_[0], b = axes_[1];
    const bool spans = rules & Arrangement::kSpans, swaps = rules & Arrangement::kSwaps;
    if (spans && a > b) return false;
    if (spans || swaps ||
        (!axis_count_ &&
         rules & (has_axes_ ? Arrangement::kAllIfEmpty : Arrangement::kAllIfNone))) {
      axis_count_ = 0;
      for (int d = spans ? a : 0; d < (spans ? b + 1 : rank); d++) axes_[axis_count_++] = d;
      if (swaps) axes_[a] = b, axes_[b] = a;
    }
    int kept = 0;
    for (int i = 0; i < axis_count_ && rank; i++)
      if (!(rules & Arrangement::kUnitsOnly) || lead.shape[axes_[i]] == 1) axes_[kept++] = axes_[i];
    lengths_[Group::kAxes] = axis_count_ = kept;
    splice_ = kept && !(rules & Arrangement::kSplicesFirst) ? axes_[0] : 0;
    return true;
  }

  // One item may stand for all, if the group stretches.
  bool add_integers(const Role& role, const Argument& given, int& used) {
    const Group& group = *role.groups;
    i64 count;
    const i64* items = items_of(given, count);
    if (count > group.slots) return false;
    if (group.flags & Group::kElastic) lengths_[group.length] = count;
    const int length = group.length == Group::kOne ? group.slots : lengths_[group.length];
    const bool repeats = count == 1 && group.flags & Group::kStretches;
    if (count != length && !repeats) return false;
    // No size comes near this, and a sum of such integers does not overflow.
    constexpr i64 kFar = i64(1) << 61;
    for (int i = length - group.slots; i < length; i++)
      integers_[used++] = i < 0 ? role.value : max(-kFar, min(items[repeats ? 0 : i], kFar));
    return true;
  }

  static int rank_of(const Role& role, const int* lengths) {
    int rank = 0;
    for (int g = 0; g < role.count; g++) rank += lengths[role.groups[g].length];
    return rank;
  }

  // Finds the caller's dimension for each slot, or -1.
  bool lay_out(const Role& role, const int* lengths, int rank) {
    if (rank > kMost) return false;
    auto placed = [&](const Group& group, int i) {
      if (group.flags & Group::kAtAxes) return (int)axes_[i];
      return group.flags & Group::kSpliced ? splice_ + i : -1;
    };
    u64 taken = 0;
    for (const Group* group = role.groups; group < role.groups + role.count; group++)
      for (int i = 0; i < lengths[group->length] && placed(*group, i) >= 0; i++)
        taken |= 1ull << placed(*group, i);
    slots_ = 0;
    for (const Group* group = role.groups; group < role.groups + role.count; group++) {
      const int length = lengths[group->length];
      for (int i = min(0, length - group->slots); i < length; i++) {
        int place = i < 0 ? -1 : placed(*group, i);
        if (i >= 0 && place < 0) taken |= 1ull << (place = __builtin_ctzll(~taken));
        if (i >= length - group->slots) places_[slots_++] = place;
      }
    }
    return !(taken >> rank);
  }

  // False if a dimension that has no slot is not 1.
  bool fill(Array& array, View& view) {
    int unplaced = 0;
    for (int d = 0; d < array.rank; d++) unplaced += array.shape[d] != 1;
    for (int s = 0; s < slots_; s++) {
      view.shape[s] = places_[s] < 0 ? 1 : array.shape[places_[s]];
      view.strides[s] = view.shape[s] > 1 ? array.strides[places_[s]] : 0;
      unplaced -= view.shape[s] != 1;
    }
    array = {array.data, slots_, array.size, view.shape, view.strides};
    return !unplaced;
  }

  bool view_input(const Role& role, Array& array, View& view) {
    int own[Group::kLengths], rank = rank_of(role, lengths_);
    __builtin_memcpy(own, lengths_, sizeof own);
    bool may_lack = role.count;  // leading dimensions
    for (const Group* group = role.groups; group < role.groups + role.count; group++) {
      may_lack &= !!(group->flags & Group::kStretches);
      if (!(group->flags & Group::kElastic)) continue;
      const int length = own[group->length] += array.rank - rank;
      if (length < 0) return false;
      lengths_[group->length] = max(length, lengths_[group->length]);
      rank = array.rank;
    }
    if ((rank != array.rank && !may_lack) || !lay_out(role, own, rank)) return false;
    for (int s = 0; s < slots_; s++)
      if (places_[s] >= 0) places_[s] -= rank - array.rank;
    if (!fill(array, view)) return false;
    each_slot(role, [&](const Group&, int s, i64& size) {
      if (view.shape[s] != 1) size = view.shape[s];
    });
    return true;
  }

  void stretch(const Role& role, View& view) {
    each_slot(role, [&](const Group& group, int s, i64& size) {
      if (group.flags & Group::kStretches && view.shape[s] == 1) view.shape[s] = size;
    });
  }

  template <class Visit> void each_slot(const Role& role, Visit visit) {
    for (int g = 0, s = 0; g < role.count; g++)
      for (int i = 0; i < role.groups[g].slots; i++)
        visit(role.groups[g], s++, sizes_[role.groups[g].symbol + i]);
  }

  const Arrangement* form_;
  int lengths_[Group::kLengths], has_axes_, axis_count_, splice_, slots_, places_[kMost];
  i64 axes_[kMost + 2], integers_[kMost], sizes_[256];
  View views_[OPSMITH_FORMS ? OPSMITH_ARRAYS : 1];
};

}  // namespace opsmith
