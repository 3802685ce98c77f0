// Uploads pageable memory through two pinned blocks. PyTorch's threads fill one while the GPU reads
// the other. The driver does the same on one thread, at a fraction of the bus's speed.
#pragma once

#include "aten_call.h"
#include "cuda.h"

namespace xla_lite {

class Staging {
 public:
  // On the default stream. `source` is dense, and is free again when this returns.
  void upload(const c10::Storage& target, const at::Tensor& source) {
    const cuda::Context context(target.device().index());
    auto* const to = static_cast<char*>(target.mutable_data());
    auto* const from = static_cast<char*>(const_cast<void*>(source.const_data_ptr()));
    std::lock_guard guard(lock_);
    for (size_t start = 0; start < source.nbytes(); start += kBlockBytes) {
      const size_t count = std::min(kBlockBytes, source.nbytes() - start);
      Block& block = blocks_[turn_++ % blocks_.size()];
      if (!block.was_read) CUDA_CALL(cuEventCreate, &block.was_read, kEventWithoutTiming);
      if (!block.data) CUDA_CALL(cuMemAllocHost_v2, &block.data, kBlockBytes);
      CUDA_CALL(cuEventSynchronize, block.was_read);
      on_host(block.data, count).copy_(on_host(from + start, count));
      CUDA_CALL(cuMemcpyHtoDAsync_v2, to + start, block.data, count, static_cast<void*>(nullptr));
      CUDA_CALL(cuEventRecord, block.was_read, static_cast<void*>(nullptr));
    }
  }

  static bool is_pageable(const at::Tensor& source, c10::Device gpu) {
    const cuda::Context context(gpu.index());
    unsigned flags;
    return CUDA_TRY(cuMemHostGetFlags, &flags, source.const_data_ptr()) != 0;
  }

 private:
  static constexpr size_t kBlockBytes = 16 << 20;
  static constexpr unsigned kEventWithoutTiming = 2;

  struct Block {
    void *data = nullptr, *was_read = nullptr;
  };

  static at::Tensor on_host(void* data, size_t count) {
    return bytes_of(c10::Storage(c10::Storage::use_byte_size_t(), count, c10::DataPtr(data, c10::kCPU)), count);
  }

  std::mutex lock_;
  std::array<Block, 2> blocks_;
  size_t turn_ = 0;
};

inline Staging& staging = *new Staging;

}  // namespace xla_lite
