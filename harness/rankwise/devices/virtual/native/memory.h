// Device memory and pinned memory: the CPU's, with a record of who has used it.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "context.h"

// One allocation on a device. No memory is really reused. Instead a block starts with the accesses
// that are left in its stream's pool, since CUDA's caching allocator could have given it any of it.
struct Block {
  Storage memory;
  size_t nbytes;
  Stream stream;
  std::shared_ptr<Context> owner;
  std::vector<Access> accesses{};
  std::vector<int> recorded_slots{};

  // These two follow the caching allocator.
  size_t rounded() const { return (nbytes + 511) / 512 * 512; }
  bool is_large() const { return nbytes > 1 << 20; }

  DeviceState& device() { return owner->devices[stream.device_index()]; }
  std::vector<Access>& pool() { return owner->stream(slot_of(stream)).pools[is_large()]; }

  void count(void (CachingAllocator::Stat::*change)(size_t)) {
    auto& stats = device().stats;
    for (size_t kind : {0, is_large() ? 2 : 1}) {  // all, and its pool
      for (auto* each : {&stats.allocation, &stats.active}) ((*each)[kind].*change)(1);
      for (auto* each : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
        ((*each)[kind].*change)(rounded());
      }
      (stats.requested_bytes[kind].*change)(nbytes);
    }
  }

  void leave_in_pool(Access& access) {
    if (access.epoch != owner->epoch || !access.checked) return;
    // After record_stream, the allocator holds the memory back until that stream has got this far.
    for (int slot : recorded_slots) {
      if (owner->precedes(access.moment, slot)) return;
    }
    access.freed = access.dense = true;
    access.job = 0;
    auto& left = pool();
    for (auto& other : left) {
      if (other.moment.slot != access.moment.slot) continue;
      if (other.moment.tick <= access.moment.tick) other = std::move(access);
      return;
    }
    left.push_back(std::move(access));
  }
};

inline void free_block(void* pointer) {
  std::unique_ptr<Block> block(static_cast<Block*>(pointer));
  std::lock_guard lock(mutex);
  block->count(&CachingAllocator::Stat::decrease);
  for (auto& access : block->accesses) block->leave_in_pool(access);
}

// Null for an empty storage, and for one that was made over somebody else's memory.
inline Block* block_of(const DataPtr& data) { return data.cast_context<Block>(free_block); }

// Makes the CPU's memory an allocation of the device, on its current stream.
inline DataPtr adopt(const Storage& memory, DeviceIndex index) {
  Stream stream = current_stream(index);
  if (!memory.nbytes()) return {nullptr, stream.device()};
  auto block = std::make_unique<Block>(Block{memory, memory.nbytes(), stream, nullptr});
  std::unique_lock lock(mutex);
  block->owner = context;
  auto& device = block->device();
  int64_t wanted = block->rounded(), room = device.limit - device.stats.allocated_bytes[0].current;
  if (wanted > room) {
    device.stats.num_ooms++;
    lock.unlock();
    ask("refuse_allocation", {int64_t{stream.device_index()}, wanted, room});
  }
  block->count(&CachingAllocator::Stat::increase);
  std::erase_if(block->pool(), [](auto& left) { return context->host.includes(left.moment); });
  block->accesses = block->pool();
  for (auto& access : block->accesses) {
    access.begin = reinterpret_cast<int64_t>(memory.data());
    access.end = access.begin + block->nbytes;
  }
  return {memory.mutable_data(), block.release(), free_block, stream.device()};
}

struct DeviceMemory final : DeviceAllocator {
  DataPtr allocate(size_t nbytes) override {
    Storage memory(Storage::use_byte_size_t(), nbytes, GetDefaultCPUAllocator(), true);
    return adopt(memory, current_device);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {
    std::lock_guard lock(mutex);
    for (auto& [slot, stream] : context->streams) stream.pools = {};
  }
  void recordStream(const DataPtr& data, Stream stream) override {
    Block* block = block_of(data);
    if (!block || stream == block->stream) return;
    std::lock_guard lock(mutex);
    std::erase(block->recorded_slots, slot_of(stream));
    block->recorded_slots.push_back(slot_of(stream));
  }
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    index = checked_index(index);
    std::lock_guard lock(mutex);
    return context->devices[index].stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override {
    reset(index, &CachingAllocator::Stat::reset_accumulated);
  }
  void resetPeakStats(DeviceIndex index) override {
    reset(index, &CachingAllocator::Stat::reset_peak);
  }

 private:
  static void reset(DeviceIndex index, void (CachingAllocator::Stat::*how)()) {
    index = checked_index(index);
    std::lock_guard lock(mutex);
    auto& stats = context->devices[index].stats;
    for (auto* each : {&stats.allocation, &stats.active, &stats.allocated_bytes,
                       &stats.active_bytes, &stats.reserved_bytes, &stats.requested_bytes}) {
      for (auto& stat : *each) (stat.*how)();
    }
  }
};
inline auto& device_memory = *new DeviceMemory();

// Pinned memory is found by address, as any tensor may be laid over it. Freeing it is always safe:
// torch holds it back until its transfers are over.
struct PinnedRange {
  size_t nbytes;
  std::vector<Access> accesses{};
};
inline auto& pinned_ranges = *new std::map<const char*, PinnedRange>();

inline PinnedRange* pinned_range_at(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  auto next = pinned_ranges.upper_bound(address);
  if (next == pinned_ranges.begin()) return nullptr;
  auto& [begin, range] = *--next;
  return address < begin + range.nbytes ? &range : nullptr;
}

// With no bytes, it unpins.
inline void pin(const void* address, size_t nbytes) {
  std::lock_guard lock(mutex);
  pinned_ranges.erase(static_cast<const char*>(address));
  if (nbytes) pinned_ranges.emplace(static_cast<const char*>(address), PinnedRange{nbytes});
}

inline bool is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  return pinned_range_at(address);
}

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t nbytes) override {
    void* address = GetDefaultCPUAllocator()->raw_allocate(nbytes);
    pin(address, nbytes);
    return {address, address, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
  static void release(void* address) {
    pin(address, 0);
    GetDefaultCPUAllocator()->raw_deallocate(address);
  }
};
inline auto& pinned_memory = *new PinnedMemory();
