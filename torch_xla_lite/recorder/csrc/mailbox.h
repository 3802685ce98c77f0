// Where a running program leaves numbers for the host. See Note [Early reads] in runtime/early_reads.py.
#pragma once

#include <cstring>
#include <thread>

#include "cuda.h"
#include "tape.h"

namespace xla_lite {

// A ticket, then the numbers.
class Mailbox {
 public:
  // `gpu` is an ordinal, or -1 for the CPU.
  void open(int64_t gpu) {
    if (words_) return;
    void* memory = nullptr;
    if (gpu >= 0) {
      const cuda::Context context(gpu);
      CUDA_CALL(cuMemAllocHost_v2, &memory, kWords * sizeof(int64_t));
    }
    words_ = memory ? new (memory) int64_t[kWords]() : new int64_t[kWords]();
  }

  // A GPU's copies only join the stream, which keeps their order. `source` is laid out as this is.
  void post(int64_t gpu, const int64_t* source, size_t count, void* stream) {
    TORCH_INTERNAL_ASSERT(words_ && count < kWords);
    if (gpu < 0) {
      std::memcpy(words_ + 1, source + 1, count * sizeof(int64_t));
      return ticket().store(*source);
    }
    const cuda::Context context(gpu);
    CUDA_CALL(cuMemcpyDtoHAsync_v2, words_ + 1, source + 1, count * sizeof(int64_t), stream);
    CUDA_CALL(cuMemcpyDtoHAsync_v2, words_, source, sizeof(int64_t), stream);
  }

  // All words once this ticket or its negation is there, or none when the time is up.
  Words await(int64_t wanted, std::chrono::microseconds longest) const {
    const auto deadline = Clock::now() + longest;
    while (std::abs(ticket().load()) != wanted) {
      if (Clock::now() >= deadline) return {};
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return Words(words_, words_ + kWords);
  }

 private:
  static constexpr size_t kWords = 1 + Limit::kEarlyResults;

  std::atomic_ref<int64_t> ticket() const { return std::atomic_ref(*words_); }

  int64_t* words_ = nullptr;
};

inline Mailbox mailbox;

}  // namespace xla_lite
