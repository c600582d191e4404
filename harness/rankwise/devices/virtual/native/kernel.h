// The one kernel of the device, which runs the CPU's, and the watch on the CPU's own operators.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>

#include <set>

#include "late.h"
#include "runtime.h"

// How to run an operator. plans.py makes these, and explains the letters.
enum class Route : char { kAsIs = 'a', kEmpty = 'e', kKernel = 'k', kSyncs = 's', kCopy = 'c' };
enum class Role : char {
  kIgnored = '-',
  kRead = 'r',
  kWritten = 'w',
  kResized = 'z',
  kStatistic = 't',
  kReadAnywhere = 'h',
  kIndices = 'i',
  kAssigned = 'v',
  kGenerator = 'g',
  kSizeHint = 'n',
};
constexpr size_t kTraining = 5;  // the argument that says whether a kStatistic is written
struct Plan {
  const char* name;
  Route route;
  const char* roles;  // one for each argument
};

inline const char* interned(const std::string& text) {
  static auto& texts = *new std::set<std::string>();
  std::lock_guard lock(mutex);
  return texts.insert(text).first->c_str();
}

inline Plan plan_of(const OperatorHandle& op, bool is_sparse) {
  static auto* plans = new std::unordered_map<OperatorName, Plan>[2];
  auto& name = op.operator_name();
  std::unique_lock lock(mutex);
  auto known = plans[is_sparse].find(name);
  // A test may define its operator again, with other arguments.
  if (known != plans[is_sparse].end() &&
      std::strlen(known->second.roles) == op.schema().arguments().size()) {
    return known->second;
  }
  lock.unlock();
  const char* letters =
      interned(ask("plan", {name.name, name.overload_name, is_sparse})[0].toStringRef());
  Plan plan{interned(name.name), Route{letters[0]}, letters + 1};
  lock.lock();
  return plans[is_sparse][name] = plan;
}

// Where kernels.py keeps a second way to run an operator, for arguments that only CUDA accepts.
constexpr auto kSecondWay = DispatchKey::PrivateUse3;
inline thread_local bool in_second_way = false;

inline bool has_second_way(const OperatorHandle& op) {
  return !in_second_way && op.hasKernelForDispatchKey(kSecondWay);
}

// One call of an operator on the device.
class Launch {
 public:
  Launch(const OperatorHandle& op, Plan plan, ArrayRef<IValue> arguments)
      : op_(op), plan_(plan), arguments_(arguments) {}

  // That of a `device` argument, or else of the first tensor on a GPU. A copy runs on its source's.
  Device device() const {
    std::optional<Device> found;
    for (auto& value : arguments_) {
      if (value.isDevice() && value.toDevice().is_cuda()) return value.toDevice();
      for_tensors(value, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && (!found || plan_.route == Route::kCopy)) found = tensor.device();
      });
    }
    return found.value_or(Device(kCUDA));
  }

  Stack run(DispatchKeySet host_keys) {
    Stream stream = current_stream(current_device);
    bool syncs = check_arguments() || plan_.route == Route::kSyncs;
    bool relocates = is_growing_resize();
    Site site = plan_.route == Route::kEmpty && !relocates ? Site() : current_site();
    Accessor kernel{plan_.name, slot_of(stream), 0, site, syncs};
    // Another's operator may have effects of its own, so it cannot be rehearsed.
    kernel.may_be_late = plan_.route != Route::kEmpty && host_keys.has(DispatchKey::CPU) &&
                         std::string_view(plan_.name).starts_with("aten::");
    if (plan_.route == Route::kCopy) {
      note_copy(kernel, stream);
    } else {
      note_arguments(kernel);
    }
    if (relocates) note(kernel, whole_storage_of(arguments_[0].toTensor()), false);
    if (syncs) synchronize(stream);

    Stack stack = lowered_arguments();
    kernel.may_be_late = false;
    if (kernel.is_late) {
      if (queue(kernel, stack)) return stack;
      TORCH_CHECK(!has_second_way(op_));  // It is tried next, and may be queued in its turn.
      note_arguments(kernel);             // This time it waits.
    }
    try {
      run_on_host(op_, host_keys, stack);
    } catch (...) {
      twins_.follow_storages();
      throw;
    }
    twins_.follow_storages();
    for_arguments([&](const Tensor& tensor, Role role, size_t) {
      if (!tensor.is_cuda() || (role != Role::kWritten && role != Role::kResized)) return;
      if (twins_.follow(tensor) && (role == Role::kWritten || relocates))
        note(kernel, tensor, true);
    });
    lift(stack);
    if (plan_.route == Route::kEmpty) return stack;
    // Having learnt the size of its result, the operator launches the kernel that fills it.
    if (syncs && !twins_.fresh.empty()) note_arguments(kernel);
    for (auto& tensor : twins_.fresh) kernel.touch(tensor, true);
    return stack;
  }

  // For an operator of the CPU's, notes what it does to pinned memory.
  void note_on_host() const {
    Accessor host{plan_.name, kHost};
    for_arguments([&](const Tensor& tensor, Role role, size_t) {
      if (uses_bytes(role)) note(host, tensor, role == Role::kWritten);
    });
  }

 private:
  void lift(Stack& results) {
    for (auto& result : results) {
      result = map_tensors(result, [&](const Tensor& tensor) { return twins_.lift(tensor); });
    }
  }

  // Makes the kernel a job, and leaves its results on `stack`. False if it cannot be one.
  bool queue(Accessor& kernel, Stack& stack) {
    auto on_device = [&](const Tensor& host) { return is_direct_ || twins_.is_twin(host); };
    auto late = std::make_unique<LateKernel>(op_, stack, on_device);
    if (!late->rehearse(stack)) return false;
    lift(stack);
    kernel.job = ask("new_job_number", {})[0].toInt();
    kernel.as_job([&] {
      note_arguments(kernel);
      for (auto& tensor : twins_.fresh) kernel.touch(tensor, true);
    });
    ask("queue_kernel", {kernel.job, plan_.name, reinterpret_cast<int64_t>(late.release())});
    return true;
  }

  static bool uses_bytes(Role role) { return role != Role::kIgnored && role != Role::kResized; }

  static void note(const Accessor& accessor, const Tensor& tensor, bool writes) {
    if (tensor.layout() == kStrided) return accessor.touch(tensor, writes);
    if (!tensor.is_sparse()) return;
    accessor.touch(sparse(tensor).indices(), writes);
    accessor.touch(sparse(tensor).values(), writes);
  }

  template <class Visit>
  void for_arguments(const Visit& visit) const {
    for (size_t i = 0; i < arguments_.size(); i++) {
      Role role{plan_.roles[i]};
      if (role == Role::kStatistic)
        role = arguments_[kTraining].toBool() ? Role::kWritten : Role::kRead;
      for_tensors(arguments_[i], [&](auto& tensor) { visit(tensor, role, i); });
    }
  }

  static Tensor whole_storage_of(const Tensor& tensor) {
    Tensor whole = lay_over(tensor.storage(), DispatchKey::CUDA, tensor);
    int64_t count = tensor.storage().nbytes() / tensor.itemsize();
    impl_of(whole).set_sizes_contiguous({count});
    impl_of(whole).set_storage_offset(0);
    return whole;
  }

  // Whether it is a resize_ that must copy its storage to new memory.
  bool is_growing_resize() const {
    if (Role{plan_.roles[0]} != Role::kResized) return false;
    const Tensor& tensor = arguments_[0].toTensor();
    if (!tensor.has_storage() || !tensor.storage().nbytes()) return false;
    int64_t end = tensor.storage_offset() + multiply_integers(arguments_[1].toDimVector());
    return end * tensor.element_size() > static_cast<int64_t>(tensor.storage().nbytes());
  }

  // Refuses what CUDA would. Returns whether the arguments make the host wait for the stream.
  bool check_arguments() const {
    bool syncs = false;
    int indices = 0, masks = 0;
    Device here = guard.getDevice();
    for_arguments([&](const Tensor& tensor, Role role, size_t position) {
      if (!uses_bytes(role)) return;
      auto refuse = [&](const char* how) {
        auto& argument = op_.schema().arguments()[position].name();
        ask(how, {plan_.name, argument, tensor.device(), here});
      };
      bool is_scalar = !tensor.dim() && role != Role::kWritten;
      bool may_be_on_host = is_scalar || role == Role::kReadAnywhere || role == Role::kIndices;
      if (tensor.device() != here && plan_.route != Route::kCopy &&
          !(tensor.is_cpu() && may_be_on_host)) {
        refuse("refuse_mixing");
      }
      if (tensor.is_cuda() && !tensor.is_sparse() && tensor.numel() &&
          tensor.storage_offset() * tensor.itemsize() + extent_of(tensor) >
              tensor.storage().nbytes()) {
        refuse("refuse_freed");
      }
      if (role == Role::kIndices) {
        indices++;
        bool is_mask = tensor.itemsize() == 1;
        masks += is_mask && tensor.is_cuda();
        syncs |= !is_mask && tensor.is_cpu();
      }
      // CUDA assigns a number under a single mask with masked_fill_, unless it is to accumulate.
      bool is_number = role == Role::kAssigned && tensor.is_cpu();
      if (is_number && indices == 1 && !arguments_[position + 1].toBool()) masks = 0;
    });
    syncs |= masks > 0;
    for (size_t i = 0; i < arguments_.size(); i++) {
      syncs |= Role{plan_.roles[i]} == Role::kSizeHint && arguments_[i].isNone();
    }
    return syncs;
  }

  void note_arguments(const Accessor& kernel) const {
    Accessor host{kernel.name, kHost, 0, kernel.site};
    for_arguments([&](const Tensor& tensor, Role role, size_t position) {
      if (!uses_bytes(role) || impl_of(tensor).is_wrapped_number()) return;
      bool may_grow = !tensor.numel() && op_.schema().arguments()[position].is_out();
      if (may_grow) return kernel.await_storage(tensor);
      note(tensor.is_cuda() || is_direct_ ? kernel : host, tensor, role == Role::kWritten);
    });
  }

  void note_copy(Accessor& kernel, const Stream& stream) {
    const Tensor &target = arguments_[0].toTensor(), &source = arguments_[1].toTensor();
    if (!target.numel()) return;
    if (target.is_cuda() && source.is_cuda()) {
      // Between two devices, their current streams wait for each other.
      Stream other = current_stream(target.get_device());
      if (other != stream) wait_stream(stream, other);
      kernel.may_be_late &= other == stream;
      note_arguments(kernel);
      if (other != stream) wait_stream(other, stream);
      return;
    }
    const Tensor& on_host = target.is_cuda() ? source : target;
    if (!on_host.is_cpu()) return;
    bool non_blocking = arguments_[2].toBool();
    // The host stages other memory itself, so it waits for a download.
    is_direct_ = on_host.is_non_overlapping_and_dense() && is_pinned(on_host.storage().data());
    kernel.holds_host = !non_blocking || (!is_direct_ && target.is_cpu());
    note_arguments(kernel);
    if (kernel.holds_host) synchronize(stream);
  }

  Stack lowered_arguments() {
    Stack stack;
    stack.reserve(arguments_.size());
    for (auto& value : arguments_) {
      if (Role{plan_.roles[stack.size()]} == Role::kGenerator) {
        auto generator = value.isNone() ? default_generators[current_device] : value.toGenerator();
        stack.emplace_back(at::check_generator<Random>(generator)->next());
      } else if (value.isDevice()) {
        stack.emplace_back(Device(kCPU));
      } else {
        stack.push_back(map_tensors(value, [&](auto& tensor) { return twins_.lower(tensor); }));
      }
    }
    return stack;
  }

  const OperatorHandle& op_;
  Plan plan_;
  ArrayRef<IValue> arguments_;
  Twins twins_;
  bool is_direct_ = false;  // it is a copy in which the device itself uses pinned memory
};

inline void run_operator(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  bool is_sparse = keys.highestPriorityTypeId() == DispatchKey::SparseCUDA;
  if (!is_sparse && keys.highestPriorityTypeId() != DispatchKey::CUDA) ask("refuse_layout", {});
  DispatchKeySet host_keys(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU);
  Plan plan = plan_of(op, is_sparse);
  size_t count = op.schema().arguments().size();
  Launch launch(op, plan, torch::jit::last(*stack, count));
  DeviceGuard on_device(launch.device());
  if (plan.route == Route::kAsIs) return op.redispatchBoxed(host_keys, stack);
  Stack results;
  try {
    results = launch.run(host_keys);
  } catch (const c10::Error&) {
    if (!has_second_way(op)) throw;
    Raised retrying{in_second_way};
    return op.callBoxedForDispatchKey(kSecondWay, *stack);
  }
  torch::jit::drop(*stack, count);
  for (auto& result : results) stack->push_back(std::move(result));
}

// torch calls this before every operator, while `update_host_watch` has it on.
inline std::unique_ptr<at::ObserverContext> watch_host(const at::RecordFunction& call) {
  if (in_cpu_kernel) return nullptr;
  bool pinned = false, on_host = true;
  for (auto& value : call.inputs()) {
    for_tensors(value, [&](const Tensor& tensor) {
      on_host &= tensor.is_cpu() && !tensor.key_set().has_any(python_ks);
      pinned |= on_host && tensor.has_storage() && is_pinned(tensor.storage().data_ptr().get());
    });
  }
  auto name = pinned && on_host ? call.operator_name() : std::nullopt;
  auto op = name ? Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (op && op->schema().arguments().size() == call.inputs().size()) {
    ArrayRef<IValue> arguments(call.inputs().data(), call.inputs().size());
    Launch(*op, plan_of(*op, false), arguments).note_on_host();
  }
  return nullptr;
}
