// What one rank knows of its devices: a vector clock for each stream, and one for the host.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <map>
#include <mutex>

#include "python.h"

constexpr int kMaxDevices = 64;
constexpr int kHost = -1;  // in place of a stream's slot
inline int device_count = 0;

// Guards all that threads share. Python is never called, nor a tensor freed, while it is held.
inline std::mutex mutex;

// A stream's index in a clock.
inline int slot_of(const Stream& stream) {
  return static_cast<int>(stream.id()) * device_count + stream.device_index();
}

// A stretch of one stream's work. The tick moves on whenever something may wait for the stream.
struct Moment {
  int slot;
  int64_t tick;
  bool operator==(const Moment&) const = default;
};

// For each stream, the last tick that is known to come first.
struct Clock {
  std::vector<int64_t> ticks;

  int64_t& operator[](size_t slot) {
    if (slot >= ticks.size()) ticks.resize(slot + 1);
    return ticks[slot];
  }
  bool includes(Moment moment) const {
    return moment.tick <= (moment.slot < std::ssize(ticks) ? ticks[moment.slot] : 0);
  }
  void join(const Clock& other) {
    if (other.ticks.size() > ticks.size()) ticks.resize(other.ticks.size());
    for (size_t i = 0; i < other.ticks.size(); i++) ticks[i] = std::max(ticks[i], other.ticks[i]);
  }
};

// What a report says of an access.
struct Detail {
  const char* name;
  Site site;
  ScalarType dtype;
  DimVector sizes, strides;
  // The source of an upload, and its hash, by which a write that is no operator's is noticed.
  mutable std::string_view uploaded{};
  size_t hash = 0;
};

struct Access {
  int64_t epoch;
  Moment moment;
  int64_t begin, end;  // addresses
  bool dense;          // every byte between them
  bool writes;
  bool checked;
  bool freed;   // it was made to a tensor that had this memory before
  int64_t job;  // or 0, for a kernel
  std::shared_ptr<const Detail> detail;
};

struct StreamState {
  Clock clock;
  // For the small and the large pool, each stream's last access to the memory that went back to it.
  std::array<std::vector<Access>, 2> pools;
};

// Work whose values arrive later, such as a collective. A kernel's are there at once.
struct Job {
  Moment moment;
  Clock after;
};

struct DeviceState {
  CachingDeviceAllocator::DeviceStats stats;
  int64_t limit = INT64_MAX;
  std::array<int, 2> streams_made{};  // of each priority
};

inline int64_t last_epoch = 0, oldest_live_epoch = 0;

struct Context {
  int64_t epoch = ++last_epoch;  // Clocks of different epochs cannot be compared.
  Clock host;
  Clock transfers;  // the last non-blocking copies to or from pinned memory
  std::map<int, StreamState> streams;
  std::map<int64_t, Job> jobs;  // those that are unfinished
  std::vector<DeviceState> devices = std::vector<DeviceState>(device_count);
  bool checking = true;
  bool tells_of_syncs = false;

  StreamState& stream(int slot) {
    auto [entry, is_new] = streams.try_emplace(slot);
    if (is_new) entry->second.clock[slot] = 1;
    return entry->second;
  }
  Moment now(int slot) { return {slot, slot == kHost ? 0 : stream(slot).clock[slot]}; }

  // Whether `moment` comes before whatever is next put on this stream.
  bool precedes(Moment moment, int slot) {
    return host.includes(moment) || (slot != kHost && stream(slot).clock.includes(moment));
  }

  // All that is on the stream so far.
  Clock record(int slot) {
    Clock& clock = stream(slot).clock;
    Clock recorded = clock;
    clock[slot]++;
    return recorded;
  }

  std::vector<int64_t> jobs_in(const Clock& clock) const {
    std::vector<int64_t> found;
    for (auto& [id, job] : jobs) {
      if (clock.includes(job.moment)) found.push_back(id);
    }
    return found;
  }
};

// The running rank's. It is never destroyed, as tensors are still freed while the process exits.
inline auto& context = *new std::shared_ptr<Context>();

// Watching the CPU's operators slows them, so it is on only while a transfer may be under way.
inline at::CallbackHandle host_watch;
inline void update_host_watch() {
  static bool watching = true;
  bool wanted = false;
  for (int slot = 0; slot < std::ssize(context->transfers.ticks); slot++) {
    wanted |= !context->host.includes({slot, context->transfers[slot]});
  }
  if (wanted != watching) (wanted ? at::reenableCallback : at::disableCallback)(host_watch);
  watching = wanted;
}

// Makes the host wait for all in `clock`, or only asks whether it is over. Returns whether it is.
inline bool synchronize(const Clock& clock, bool blocking = true) {
  std::unique_lock lock(mutex);
  auto jobs = context->jobs_in(clock);
  lock.unlock();
  if (!jobs.empty() && !ask("finish", {jobs, blocking})[0].toBool()) return false;
  lock.lock();
  context->host.join(clock);
  update_host_watch();
  return true;
}

inline bool synchronize(const Stream& stream, bool blocking = true) {
  std::unique_lock lock(mutex);
  Clock clock = context->record(slot_of(stream));
  bool tells = blocking && context->tells_of_syncs;
  lock.unlock();
  if (tells) ask("synchronizing", {});
  return synchronize(clock, blocking);
}

inline void wait_stream(const Stream& waiting, const Stream& awaited) {
  std::lock_guard lock(mutex);
  context->stream(slot_of(waiting)).clock.join(context->record(slot_of(awaited)));
}

// As in CUDA, each thread has a current device, and a current stream on every device.
inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<StreamId, kMaxDevices> current_streams{};

inline DeviceIndex checked_index(DeviceIndex index) {
  if (index >= device_count) ask("refuse_device", {int64_t{index}});
  return index < 0 ? current_device : index;
}

inline Stream stream_on(DeviceIndex index, StreamId id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, index), id);
}

inline Stream current_stream(DeviceIndex index) {
  index = checked_index(index);
  return stream_on(index, current_streams[index]);
}
