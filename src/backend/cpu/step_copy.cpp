#include "backend/cpu/step_copy.h"

#include "base/error.h"
#include "base/integers.h"

namespace treadle::cpu {
namespace {

/// Copies what each item's span names into `storage`, and points the span at the copy.
template <class Item, class T>
void rehome(std::vector<Item>& items, std::span<const T> Item::* member, std::vector<T>& storage) {
  storage.clear();
  for (const Item& item : items) {
    storage.insert(storage.end(), (item.*member).begin(), (item.*member).end());
  }
  const T* next = storage.data();
  for (Item& item : items) {
    item.*member = {next, (item.*member).size()};
    next += (item.*member).size();
  }
}

}  // namespace

void StepCopy::assign(const Step& step) {
  step_ = step;
  rehome(step_.rows, &Row::pages, pages_);
  rehome(step_.admissions, &Admission::history, histories_);
  params_.resize(step.admissions.size());
  for (size_t i = 0; i < params_.size(); ++i) {
    params_[i] = *step.admissions[i].params;
    step_.admissions[i].params = &params_[i];
  }
}

void StepCopy::copy_masks() {
  masks_.assign(step_.masks.begin(), step_.masks.end());
  step_.masks = masks_;
}

void StepCopy::advance(std::span<Cursor> cursors) {
  int first = 0;
  for (Row& row : step_.rows) {
    Cursor& cursor = cursors[index_of(row.slot)];
    if (row.continues) {
      row.start = cursor.position;
      step_.tokens[first] = cursor.token;
    }
    cursor.position = row.start + row.count;
    first += row.count;
  }
}

void StepQueue::push(const Step& step) {
  if (pushed_ - popped_ == steps_.size()) fail("too many steps are in flight");
  steps_[pushed_++ % steps_.size()].assign(step);
}

StepCopy& StepQueue::front() {
  if (empty()) fail("no step is in flight");
  return steps_[popped_ % steps_.size()];
}

StepCopy& StepQueue::pop() {
  StepCopy& oldest = front();
  ++popped_;
  return oldest;
}

}  // namespace treadle::cpu
