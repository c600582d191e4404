// Compares each access to memory with the earlier ones, and tells Python of those out of order.
#pragma once

#include "memory.h"

// Of an allocation's accesses that nothing has replaced, at least half this many are kept.
constexpr size_t kMaxAccesses = 2048;

// The bytes from a tensor's first element to the end of its last.
inline int64_t extent_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.nbytes();
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); i++) last += (tensor.size(i) - 1) * tensor.stride(i);
  return (last + 1) * tensor.itemsize();
}

// Whether whatever would race with `earlier` must also race with `later`, which is ordered after.
// If they are neighbours from one line, as in a loop over a buffer, `later` grows to make it so.
inline bool replaces(Access& later, const Access& earlier) {
  if (earlier.writes && !earlier.freed && !later.writes) return false;
  if (earlier.checked && !later.checked) return false;
  bool within = later.begin <= earlier.begin && earlier.end <= later.end;
  if (!later.dense) {
    return within && !earlier.dense && later.begin == earlier.begin &&
           later.detail->sizes == earlier.detail->sizes &&
           later.detail->strides == earlier.detail->strides &&
           later.detail->dtype == earlier.detail->dtype;
  }
  if (within) return true;
  bool continues = earlier.dense && earlier.moment == later.moment && !earlier.freed &&
                   earlier.writes == later.writes && earlier.checked == later.checked &&
                   !later.job && earlier.detail->site == later.detail->site;
  if (!continues) return false;
  later.begin = std::min(later.begin, earlier.begin);
  later.end = std::max(later.end, earlier.end);
  return true;
}

// An upload of these bytes that may still be under way, and whose source has changed unseen.
inline std::optional<Access> find_refilled(const Access& access, std::vector<Access>& history) {
  std::optional<Access> found;
  for (auto& earlier : history) {
    auto& uploaded = earlier.detail->uploaded;
    if (uploaded.empty() || access.end <= earlier.begin || earlier.end <= access.begin) continue;
    if (earlier.epoch != access.epoch || context->host.includes(earlier.moment)) continue;
    bool has_changed = std::hash<std::string_view>()(uploaded) != earlier.detail->hash;
    if (has_changed && access.checked && earlier.checked) found = earlier;
    if (has_changed || access.writes) uploaded = {};
  }
  return found;
}

// The layout that callbacks.py reads.
inline void describe(const Access& access, Stack& stack) {
  auto& detail = *access.detail;
  auto& [inner, users] = detail.site;
  stack.emplace_back(detail.name);
  stack.emplace_back(detail.dtype);
  stack.emplace_back(IntArrayRef(detail.sizes));
  stack.emplace_back(IntArrayRef(detail.strides));
  stack.emplace_back(std::vector<int64_t>{access.moment.slot, access.begin, access.end,
                                          access.dense, access.writes, access.freed, access.job,
                                          inner.code, inner.line, users.code, users.line});
}

// A kernel, a job or the host, as it uses tensors.
struct Accessor {
  const char* name;
  int slot;
  int64_t job = 0;
  Site site = current_site();
  bool holds_host = true;  // whether a real GPU's host would wait for it too
  bool may_be_late = false;
  mutable bool is_late = false;  // a job has yet to bring values that it needs

  // Starts `job`, whose accesses `note` makes.
  template <class Note>
  void as_job(const Note& note) const {
    std::unique_lock lock(mutex);
    context->jobs[job] = {context->now(slot), context->stream(slot).clock};
    lock.unlock();
    note();
    lock.lock();
    context->record(slot);  // Whoever needs this job's values does not need the next one's.
  }

  void touch(const Tensor& tensor, bool writes) const {
    if (!tensor.numel()) return;
    Block* block = block_of(tensor.storage().data_ptr());
    int64_t begin = reinterpret_cast<int64_t>(tensor.storage().data());
    begin += tensor.storage_offset() * tensor.itemsize();
    auto detail = std::make_shared<Detail>(Detail{
        name, site, tensor.scalar_type(), DimVector(tensor.sizes()), DimVector(tensor.strides())});
    std::unique_lock lock(mutex);
    auto* pinned = block ? nullptr : pinned_range_at(tensor.storage().data());
    if (!block && !pinned) return;
    if (pinned && slot != kHost && !writes) {
      detail->uploaded = {reinterpret_cast<char*>(begin), tensor.nbytes()};
      detail->hash = std::hash<std::string_view>()(detail->uploaded);
    }
    Access access{context->epoch,
                  context->now(slot),
                  begin,
                  begin + extent_of(tensor),
                  tensor.is_non_overlapping_and_dense(),
                  writes,
                  context->checking,
                  false,
                  job,
                  std::move(detail)};
    std::vector<Access> unordered;
    Clock needed;
    auto refilled = pinned ? find_refilled(access, pinned->accesses) : std::nullopt;
    add(access, block ? block->accesses : pinned->accesses, unordered, needed);
    if (pinned && slot != kHost) {
      context->transfers[slot] = access.moment.tick;
      update_host_watch();
    }
    auto jobs = needed.ticks.empty() ? std::vector<int64_t>() : context->jobs_in(needed);
    if (!jobs.empty()) access.detail->uploaded = {};  // Its bytes have yet to arrive.
    lock.unlock();
    auto report = [&](const char* how, const Access& earlier) {
      Stack stack{access.epoch, block ? slot_of(block->stream) : kHost};
      describe(earlier, stack);
      describe(access, stack);
      ask(how, std::move(stack));
    };
    if (refilled) report("refilled", *refilled);
    for (auto& earlier : unordered) report("unordered", earlier);
    if (job || jobs.empty() || (may_be_late && is_late)) return;
    if (holds_host) return void(ask("finish", {jobs, true}));
    is_late = !ask("finish_early", {jobs, may_be_late})[0].toBool();
  }

  // A kernel may grow an empty `out` over bytes that jobs still use.
  void await_storage(const Tensor& tensor) const {
    Block* block = tensor.has_storage() ? block_of(tensor.storage().data_ptr()) : nullptr;
    if (!block || job) return;
    Clock needed;
    std::unique_lock lock(mutex);
    for (auto& earlier : block->accesses) {
      auto unfinished = context->jobs.find(earlier.job);
      if (unfinished == context->jobs.end() || !context->precedes(earlier.moment, slot)) continue;
      needed.join(unfinished->second.after);
    }
    auto jobs = context->jobs_in(needed);
    lock.unlock();
    if (!jobs.empty()) ask("finish_early", {jobs, false});
  }

 private:
  // Finds the accesses that this one may race with, and the jobs whose values it needs.
  void add(const Access& access, std::vector<Access>& history, std::vector<Access>& unordered,
           Clock& needed) const {
    Access kept = access;
    auto is_unfinished = [](const Access& each) {
      return each.job && context->jobs.count(each.job);
    };
    std::erase_if(history, [&](const Access& earlier) {
      if (earlier.epoch != access.epoch) return earlier.epoch < oldest_live_epoch;
      if (context->host.includes(earlier.moment)) return true;
      if (access.end < earlier.begin || earlier.end < access.begin) return false;
      bool overlaps = access.begin < earlier.end && earlier.begin < access.end;
      bool conflicts = overlaps && (access.writes || (earlier.writes && !earlier.freed));
      if (!context->precedes(earlier.moment, slot)) {
        if (conflicts && access.checked && earlier.checked) unordered.push_back(earlier);
        return false;
      }
      if (!is_unfinished(earlier)) return replaces(kept, earlier);
      if (conflicts) needed.join(context->jobs.at(earlier.job).after);
      return false;
    });
    if (slot == kHost) return;  // It is over before anything else is launched.
    if (history.size() >= kMaxAccesses) {
      auto middle = history.begin() + kMaxAccesses / 2;
      history.erase(std::remove_if(history.begin(), middle, std::not_fn(is_unfinished)), middle);
    }
    history.push_back(std::move(kept));
  }
};
