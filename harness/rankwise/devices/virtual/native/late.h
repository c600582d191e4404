// A kernel that is queued until its arguments arrive, so that the host can run on.
#pragma once

#include <c10/core/RefcountedDeleter.h>

#include "accesses.h"
#include "twins.h"

// Sets a flag for a scope.
struct Raised {
  bool& flag;
  bool before = std::exchange(flag, true);
  ~Raised() { flag = before; }
};
inline thread_local bool in_cpu_kernel = false;

inline void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
  impl::ExcludeDispatchKeyGuard plain(autocast_dispatch_keyset | python_ks |
                                      autograd_dispatch_keyset_with_ADInplaceOrView);
  Raised unwatched{in_cpu_kernel};
  op.redispatchBoxed(keys, &stack);
}

// A CPU tensor of the same form, with memory of its own that is all zeros.
inline Tensor blank_like(const Tensor& like) {
  size_t nbytes = like.numel() ? extent_of(like) : 0;
  Storage memory(Storage::use_byte_size_t(), nbytes, GetDefaultCPUAllocator(), true);
  if (nbytes) std::memset(memory.mutable_data(), 0, nbytes);
  Tensor blank = lay_over(memory, DispatchKey::CPU, like);
  impl_of(blank).set_storage_offset(0);
  return blank;
}

inline bool have_one_form(const Tensor& one, const Tensor& other) {
  return one.dtype() == other.dtype() && one.sizes() == other.sizes() &&
         one.strides() == other.strides();
}

// A rehearsal on zeros gives the results their form and memory. Their values come with `run`.
class LateKernel {
 public:
  // `on_device` tells the arguments that the kernel uses as it runs from those that are copied now.
  template <class OnDevice>
  LateKernel(const OperatorHandle& op, const Stack& arguments, const OnDevice& on_device)
      : op_(op) {
    std::map<StorageImpl*, Storage> kept;  // A later resize must not take their bytes away.
    for (auto& value : arguments) {
      arguments_.push_back(map_tensors(value, [&](const Tensor& tensor) {
        if (impl_of(tensor).is_wrapped_number()) return tensor;
        if (!on_device(tensor)) return copy_of(tensor);
        const Storage& own = tensor.storage();
        if (!own.resizable() || !own.allocator()) return lay_over(own, DispatchKey::CPU, tensor);
        Storage& memory = kept[own.unsafeGetStorageImpl()];
        if (!memory) memory = newStorageImplFromRefcountedDataPtr(own);
        return lay_over(memory, DispatchKey::CPU, tensor);
      }));
    }
  }

  // Replaces the arguments on `stack` with results. False if zeros do not show what those are.
  bool rehearse(Stack& stack) try {
    std::vector<std::pair<Tensor, Tensor>> blanks;  // each with the argument that it stands for
    Stack trial;
    for (auto& value : stack) {
      trial.push_back(map_tensors(value, [&](const Tensor& tensor) {
        if (impl_of(tensor).is_wrapped_number()) return tensor;
        return blanks.emplace_back(blank_like(tensor), tensor).first;
      }));
      if (value.isGenerator()) trial.back() = value.toGenerator().clone();
    }
    run_on_host(op_, DispatchKeySet(DispatchKey::CPU), trial);
    bool follows_default_dtype = true;  // which may be another by the time that it runs
    for (auto& [blank, argument] : blanks) {
      TORCH_CHECK(have_one_form(blank, argument));
      follows_default_dtype &= isIntegralType(argument.scalar_type(), true);
    }
    for (auto& value : trial) {
      value = map_tensors(value, [&](const Tensor& result) {
        for (auto& [blank, argument] : blanks) {
          if (result.is_same(blank)) return results_.emplace_back(), argument;
          TORCH_CHECK(!result.is_alias_of(blank));
        }
        TORCH_CHECK(result.layout() == kStrided);
        TORCH_CHECK(!follows_default_dtype || isIntegralType(result.scalar_type(), true));
        return results_.emplace_back(result);
      });
    }
    stack = std::move(trial);
    return true;
  } catch (const c10::Error&) {
    return false;
  }

  void run() {
    run_on_host(op_, DispatchKeySet(DispatchKey::CPU), arguments_);
    auto next = results_.begin();
    for (auto& value : arguments_) {
      for_tensors(value, [&](const Tensor& result) {
        TORCH_CHECK(next != results_.end(), "the number of its results depends on values");
        const Tensor& place = *next++;
        if (!place.defined()) return;
        TORCH_CHECK(have_one_form(place, result), "the form of its result depends on values");
        copy_bytes(result, place);
      });
    }
  }

 private:
  static void copy_bytes(const Tensor& from, const Tensor& to) {
    if (from.numel()) std::memcpy(to.data_ptr(), from.const_data_ptr(), extent_of(from));
  }
  static Tensor copy_of(const Tensor& tensor) {
    Tensor copy = blank_like(tensor);
    copy_bytes(tensor, copy);
    return copy;
  }

  OperatorHandle op_;
  Stack arguments_;
  std::vector<Tensor> results_;  // undefined for one that is an argument
};
