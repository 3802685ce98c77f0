// The memory in which a program runs once, on zeros and beside the job. compiler/rehearsals.py
// drives this, and has the reasons.
#pragma once

#include <cstdint>
#include <mutex>

namespace xla_lite::cuda {

// It is the driver's, so that PyTorch's allocator neither keeps it nor counts it.
class Rehearsal {
 public:
  explicit Rehearsal(int64_t nbytes);
  ~Rehearsal();
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

  int64_t zeros() const { return zeros_; }

 private:
  std::lock_guard<std::mutex> lock_;
  int64_t zeros_ = 0;
};

}  // namespace xla_lite::cuda
