// What torch asks of a device's runtime: streams, events, generators, and facts about itself.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <chrono>

#include "memory.h"

// As in CUDA, each priority has this many streams on a device, which are handed out in turn.
constexpr int kPoolSize = 32;

struct Recorded {
  int64_t epoch;
  Moment moment;
  Clock clock;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  DeviceCapability getDeviceCapability(Device) const override { return {}; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = checked_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_device, checked_index(device.index()))};
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override {
    return stream_on(checked_index(device.index()), 0);
  }
  Stream getNewStream(Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  Stream getStreamFromGlobalPool(Device device, bool high) const override {
    DeviceIndex index = checked_index(device.index());
    std::lock_guard lock(mutex);
    int& made = context->devices[index].streams_made[high];
    made = made % kPoolSize + 1;
    return stream_on(index, high * kPoolSize + made);
  }
  Stream exchangeStream(Stream stream) const override {
    DeviceIndex index = checked_index(stream.device_index());
    return stream_on(index, std::exchange(current_streams[index], stream.id()));
  }
  bool queryStream(const Stream& stream) const override { return synchronize(stream, false); }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(DeviceIndex index) const override {
    index = checked_index(index);
    Clock all;
    std::unique_lock lock(mutex);
    for (auto& [slot, state] : context->streams) {
      if (slot % device_count == index) all.join(context->record(slot));
    }
    lock.unlock();
    synchronize(all);
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    device_memory.recordStream(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex index, EventFlag) const override {
    if (index >= 0 && index != stream.device_index()) {
      ask("refuse_event", {int64_t{index}, int64_t{stream.device_index()}});
    }
    int slot = slot_of(stream);
    std::lock_guard lock(mutex);
    if (!*event) *event = new Recorded();
    *static_cast<Recorded*>(*event) = {context->epoch, context->now(slot), context->record(slot)};
  }
  void block(void* event, const Stream& stream) const override {
    Clock clock = clock_of(event);
    std::lock_guard lock(mutex);
    context->stream(slot_of(stream)).clock.join(clock);
  }
  bool queryEvent(void* event) const override { return synchronize(clock_of(event), false); }
  void synchronizeEvent(void* event) const override { synchronize(clock_of(event)); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Recorded*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = static_cast<Recorded*>(end)->time - static_cast<Recorded*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  static Clock clock_of(void* event) {
    auto* recorded = static_cast<Recorded*>(event);
    std::lock_guard lock(mutex);
    return recorded && recorded->epoch == context->epoch ? recorded->clock : Clock();
  }
};
inline auto& guard = *new Guard();

// A seed and an offset, laid out as CUDA's, because DTensor edits them in the state's bytes.
struct Random final : GeneratorImpl {
  struct State {
    uint64_t seed = default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state;

  explicit Random(DeviceIndex index, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl({kCUDA, index}, DispatchKeySet()), state(std::move(state)) {}
  static DeviceType device_type() { return kCUDA; }

  // The CPU generator from which one operator draws.
  at::Generator next() {
    std::lock_guard lock(mutex_);
    std::string_view bytes(reinterpret_cast<char*>(state.get()), sizeof(State));
    auto generator = at::detail::createCPUGenerator(std::hash<std::string_view>()(bytes));
    state->offset += 4;
    return generator;
  }

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  void set_offset(uint64_t offset) override { state->offset = offset; }
  uint64_t get_offset() const override { return state->offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state.get(), bytes.data(), sizeof(State));
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  // torch.compile replays dropout through these two.
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    state = dynamic_cast<Random&>(*other).state;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return make_intrusive<Random>(device().index(), state);
  }
  Random* clone_impl() const override {
    return new Random(device().index(), std::make_shared<State>(*state));
  }
};
inline auto& default_generators = *new std::vector<at::Generator>();

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  std::string showConfig() const override { return ""; }
  DeviceIndex deviceCount() const override { return device_count; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Device getDeviceFromPtr(void*) const override { return guard.getDevice(); }
  void deviceSynchronize(DeviceIndex index) const override { guard.synchronizeDevice(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(checked_index(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Random>(index);
  }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
};
