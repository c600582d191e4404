// CPU tensors over the memory of a call's device tensors, and the way back for its results.
#pragma once

#include <ATen/SparseTensorImpl.h>

#include "memory.h"

inline TensorImpl& impl_of(const Tensor& tensor) { return *tensor.unsafeGetTensorImpl(); }

inline auto& sparse(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl&>(impl_of(tensor));
}

inline bool holds_tensors(const IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

template <class Visit>
void for_tensors(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!holds_tensors(value)) return;
  for (auto& item : value.toListRef()) for_tensors(item, visit);
}

template <class Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!holds_tensors(value)) return value;
  impl::GenericList list(value.toList().elementType());
  for (auto& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

inline void copy_geometry(const TensorImpl& from, TensorImpl& to) {
  to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  if (from.is_conj() != to.is_conj()) to._set_conj(from.is_conj());
  if (from.is_neg() != to.is_neg()) to._set_neg(from.is_neg());
}

inline Tensor lay_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  copy_geometry(impl_of(like), impl_of(tensor));
  return tensor;
}

template <class Convert>
Tensor fill_sparse(const Tensor& from, const Tensor& to, Convert convert) {
  auto& source = sparse(from);
  sparse(to).raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
  sparse(to).set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  sparse(to).set_coalesced(source.coalesced());
  return to;
}

inline Tensor blank_sparse(DispatchKey key, const Tensor& like) {
  return at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(key), like.dtype());
}

// The CPU storage with a device storage's bytes.
inline Storage memory_of(const Storage& storage) {
  if (Block* block = block_of(storage.data_ptr())) return block->memory;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(),
                 DataPtr(storage.data_ptr().get(), kCPU), GetDefaultCPUAllocator(), true);
}

// It is used with the call's device as the current one.
class Twins {
 public:
  // Device tensors over memory that the call has allocated.
  SmallVector<Tensor, 2> fresh;

  Tensor lower(const Tensor& ours) {
    for (auto& pair : tensors_) {
      if (pair.ours.is_same(ours)) return pair.host;
    }
    Tensor host = ours;
    if (ours.is_cuda() && ours.is_sparse()) {
      host = blank_sparse(DispatchKey::SparseCPU, ours);
      fill_sparse(ours, host, [&](const Tensor& part) { return lower(part); });
    } else if (ours.is_cuda()) {
      storages_.push_back({ours.storage(), memory_of(ours.storage())});
      host = lay_over(storages_.back().host, DispatchKey::CPU, ours);
    }
    tensors_.push_back({ours, host});
    return host;
  }

  // Whether `host` lies over a device tensor.
  bool is_twin(const Tensor& host) const {
    auto is_its = [&](auto& pair) { return pair.ours.is_cuda() && pair.host.is_same(host); };
    return std::any_of(tensors_.begin(), tensors_.end(), is_its);
  }

  Tensor lift(const Tensor& host) {
    for (auto& pair : tensors_) {
      if (pair.host.is_same(host)) return pair.ours;
    }
    if (host.is_sparse()) return lift_into(blank_sparse(DispatchKey::SparseCUDA, host), host);
    if (host.layout() != kStrided || host.is_nested() || host.is_quantized()) {
      ask("refuse_layout", {});
    }
    size_t known = storages_.size();
    Tensor ours = lay_over(lift(host.storage()), DispatchKey::CUDA, host);
    if (storages_.size() > known) fresh.push_back(ours);
    return ours;
  }

  // Follows what the kernel did to its arguments' storages. It must be called even if that failed.
  void follow_storages() {
    for (auto& [ours, host] : storages_) {
      if (ours.data() == host.data() || (!ours.nbytes() && !host.nbytes())) continue;
      ours.set_data_ptr_noswap(DataPtr(nullptr, ours.device()));
      ours.set_nbytes(0);
      ours.set_data_ptr_noswap(adopt(host, ours.device().index()));
      ours.set_nbytes(host.nbytes());
    }
  }

  // Follows what the kernel did to an argument that it may write. Returns whether it has moved.
  bool follow(const Tensor& ours) {
    Tensor host = lower(ours);
    if (ours.is_sparse()) return lift_into(ours, host).defined();
    bool moved = ours.storage().data() != host.storage().data();
    if (moved) impl_of(ours).set_storage_keep_dtype(lift(host.storage()));
    moved |= ours.sizes() != host.sizes() || ours.strides() != host.strides() ||
             ours.storage_offset() != host.storage_offset();
    if (moved || ours.is_conj() != host.is_conj()) copy_geometry(impl_of(host), impl_of(ours));
    return moved;
  }

 private:
  Storage lift(const Storage& host) {
    for (auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.ours;
    }
    Storage ours(Storage::use_byte_size_t(), host.nbytes(), adopt(host, current_device),
                 &device_memory, true);
    storages_.push_back({ours, host});
    return ours;
  }
  Tensor lift_into(const Tensor& ours, const Tensor& host) {
    return fill_sparse(host, ours, [&](const Tensor& part) { return lift(part); });
  }

  template <class T>
  struct Pair {
    T ours, host;
  };
  SmallVector<Pair<Tensor>, 4> tensors_;
  SmallVector<Pair<Storage>, 4> storages_;
};
