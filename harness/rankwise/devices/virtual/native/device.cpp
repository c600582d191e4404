// Makes "cuda" a working device on a machine with no GPU: the functions that library.py calls.
// The headers are compiled as one unit, since nearly all of a build's time goes into torch's own.
// Only these functions are exported.
#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout_backward.h>
#include <pthread.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "kernel.h"

// DDP asserts that its device has a timer.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

// On a CUDA build, torch warns that its kernels are replaced.
struct Silence final : WarningHandler {
  void process(const Warning&) override {}
};

// The CPU's takes no generator, so it would draw from the CPU's. Python would take twice as long.
std::tuple<Tensor, Tensor> drop_out(const Tensor& input, double p, std::optional<bool> train) {
  Tensor mask = at::empty_like(input, kBool);
  if (train == false) return {input.clone(), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {at::native_dropout_backward(input, mask, p == 1 ? 0 : 1 / (1 - p)), mask};
}

auto& contexts = *new std::map<int64_t, std::shared_ptr<Context>>();  // by rank
auto& registrations = *new std::vector<RegistrationHandleRAII>();

#pragma GCC visibility push(default)
extern "C" {

// Takes the place of CUDA's runtime, with no devices so far.
void claim_cuda(bool (*classify)(void*)) {
  is_users_code = classify;
  impl::registerDeviceGuard(kCUDA, &guard);
}

void add_devices(int count) {
  device_count = count;
  context = std::make_shared<Context>();
  SetAllocator(kCUDA, &device_memory, UINT8_MAX);
  // Importing torch has fixed the hooks' address, so ours are made in the place of those there.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  at::globalContext().lazyInitDevice(kCUDA);
  c10d::TimerRegistry()->Register(
      kCUDA, [](Device) { return std::make_unique<NoTimer>(); }, REGISTRY_PREFERRED);
  auto run = KernelFunction::makeFromBoxedFunction<&run_operator>();
  registrations.push_back(Dispatcher::singleton().registerFallback(DispatchKey::CUDA, run, ""));
  host_watch = at::addGlobalCallback(
      at::RecordFunctionCallback(watch_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  update_host_watch();
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

void take_operator(const char* name, const char* overload, const char* key) {
  Silence silence;
  WarningUtils::WarningHandlerGuard quiet(&silence);
  auto run = std::string_view(name) == "aten::native_dropout" && std::string_view(key) == "CUDA"
                 ? KernelFunction::makeFromUnboxedFunction(TORCH_FN(drop_out))
                 : KernelFunction::makeFromBoxedFunction<&run_operator>();
  registrations.push_back(Dispatcher::singleton().registerImpl(
      {name, overload}, parseDispatchKey(key), run, {}, {}, "rankwise"));
}

void add_default_generator(GeneratorImpl* generator) {
  default_generators.emplace_back(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

void leave_rank(int64_t rank) {
  std::lock_guard lock(mutex);
  contexts[rank] = context;
}

void enter_rank(int64_t rank) {
  std::lock_guard lock(mutex);
  auto& entered = contexts[rank];
  if (!entered) {
    entered = std::make_shared<Context>();
    // Its streams must differ from those that were made before the ranks started.
    auto& first = contexts.begin()->second->devices;
    for (int i = 0; i < device_count; i++) entered->devices[i].streams_made = first[i].streams_made;
  }
  context = entered;
  update_host_watch();
}

void forget_history() {
  std::lock_guard lock(mutex);
  contexts.clear();
  auto devices = std::move(context->devices);
  *context = Context();
  context->devices = std::move(devices);
  oldest_live_epoch = context->epoch;
  update_host_watch();
  current_device = 0;
  current_streams = {};
}

bool set_checking(bool on) { return std::exchange(context->checking, on); }
void tell_of_syncs(bool on) { context->tells_of_syncs = on; }
void limit_memory(int index, int64_t nbytes) { context->devices[index].limit = nbytes; }
void pin_range(void* address, int64_t nbytes) { pin(address, nbytes); }

bool host_has_waited_for(Recorded* event) {
  std::lock_guard lock(mutex);
  return !event || event->epoch != context->epoch || context->host.includes(event->moment);
}

void record_stream(StorageImpl* storage, int index, int64_t id) {
  device_memory.recordStream(storage->data_ptr(), stream_on(index, id));
}

void swap_storages(StorageImpl* one, StorageImpl* other) {
  size_t nbytes = one->nbytes();
  other->set_data_ptr_noswap(one->set_data_ptr(other->set_data_ptr({nullptr, other->device()})));
  one->set_nbytes(other->nbytes());
  other->set_nbytes(nbytes);
}

// Lays a CPU tensor over a device tensor's memory, which then outlives the device's allocation, and
// any kernel that resizes it.
void view_on_host(TensorImpl* ours, TensorImpl* host) {
  host->set_storage_keep_dtype(newStorageImplFromRefcountedDataPtr(memory_of(ours->storage())));
  copy_geometry(*ours, *host);
}

// The first `written` tensors are written, and the rest read. Returns false if Python raised.
bool start_job(int64_t job, const char* name, int index, int64_t id, TensorImpl** tensors,
               int count, int written) try {
  Accessor accessor{interned(name), slot_of(stream_on(index, id)), job};
  accessor.as_job([&] {
    for (int i = 0; i < count; i++) {
      Tensor tensor(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::reclaim_copy(tensors[i]));
      accessor.touch(tensor, i < written);
    }
  });
  return true;
} catch (...) {
  return false;
}

// Runs a kernel that was queued, or only drops it. Returns its error, or an empty text.
const char* end_late_kernel(LateKernel* kernel, bool run) try {
  std::unique_ptr<LateKernel> owned(kernel);
  if (run) owned->run();
  return "";
} catch (const c10::Error& error) {
  return interned(error.what_without_backtrace());
} catch (const std::exception& error) {
  return interned(error.what());
}

// Whether one unfinished job must be over before another starts.
bool job_precedes(int64_t earlier, int64_t later) {
  std::lock_guard lock(mutex);
  auto& jobs = context->jobs;
  return jobs.count(earlier) && jobs.count(later) &&
         jobs[later].after.includes(jobs[earlier].moment);
}

void end_job(int64_t job) {
  std::lock_guard lock(mutex);
  context->jobs.erase(job);
  for (auto& [rank, each] : contexts) each->jobs.erase(job);
}
}
#pragma GCC visibility pop
