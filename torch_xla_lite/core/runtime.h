// All of the core's state: one object for the process, and one for each thread.
//
// Note [Locks]
// The device lock is taken first. One thread at a time holds it to record, run or read, in C++ or
// in Python, and may take it again. The tape lock comes second. It guards what any thread may do at
// any time, such as freeing a tensor, so nothing that can take the GIL or wait for a GPU may happen
// under it. Copying or dropping a Tensor can take the GIL. The other locks are leaves.
#pragma once

#include <ATen/core/Generator.h>

#include <atomic>
#include <map>
#include <mutex>

#include "cuda/staging.h"
#include "eager/hit_counts.h"
#include "eager/known_kernels.h"
#include "exec/buffers.h"
#include "exec/guards.h"
#include "exec/replays.h"
#include "trace/cuts.h"
#include "trace/plans.h"
#include "trace/tape.h"

namespace xla_lite {

// Python sets them under both locks.
struct Settings {
  uint64_t supported_dtypes = 0;  // One bit for each ScalarType.
  c10::Device hardware = c10::kCPU;
  int64_t cuda_capability = 0;  // The major one, or 0 if fused attention is not to be used.
  int64_t max_pending_ops = 32768;
  int64_t first_report = 2;  // The hit count at which Python first hears of a tape.
  std::atomic<bool> has_first_tier = false;
  std::atomic<bool> uses_torch_memory = false;  // Else uploads go to XLA's buffers.
  std::atomic<bool> keeps_shadows = true;
  std::atomic<bool> reads_shadows = true;
  std::atomic<bool> reports_reads = false;
  std::atomic<bool> verifies = false;
};

// What the core has done without Python.
struct Counters {
  std::array<std::atomic<int64_t>, Total::kCount> totals{};
  std::array<std::atomic<int64_t>, CutReason::kCount> cuts{};
};

struct Runtime {
  Settings settings;
  Counters counters;
  at::Generator default_generator;
  std::atomic<bool> has_started = false;
  std::atomic<bool> is_forked = false;
  std::atomic<bool> has_exposed_memory = false;   // Or has had. Until then no call looks for it.
  std::atomic<bool> errors_are_due = false;       // Python has an urgent one for some thread.
  std::atomic<bool> has_new_programs = false;     // A background compile has ended.
  std::atomic<int> compiler_process = 0;          // Its id, while it may hold a GPU's memory.
  std::atomic<bool> has_rehearsed = false;        // Since the job last ran out of memory.
  std::atomic<bool> collector_is_paused = false;  // See compiler/shield.py.

  std::recursive_mutex device_lock;
  GuardTable guards;     // Guarded by device_lock.
  HitCounts hit_counts;  // Guarded by device_lock.
  Replays replays;       // Guarded by device_lock.

  std::mutex tape_lock;
  // The device lock is enough to read the parts of the tape that only its holder changes.
  Tape tape{.id = 1};        // Guarded by tape_lock.
  CellTable cells;           // Guarded by tape_lock.
  PlanCache plans;           // Guarded by tape_lock.
  CutPoints cut_points;      // Guarded by tape_lock.
  Outbox outbox;             // Guarded by tape_lock.
  int64_t last_tape_id = 1;  // Guarded by tape_lock.
  // By op, the calls that a GPU has refused.
  std::map<int64_t, int64_t> calls_on_host;  // Guarded by tape_lock.

  std::mutex cuda_generator_lock;  // Held while attention borrows CUDA's default generator.

  std::mutex rehearsal_lock;  // Held while a rehearsal has memory.

  std::mutex pinned_lock;
  std::map<const void*, c10::DataPtr> pinned_blocks;  // Guarded by pinned_lock.

  // Each of these has a lock of its own.
  MemoryLedger memory;
  cuda::Staging staging;
  KnownKernels known_kernels;
};

// Never destroyed, since tensors outlive static destructors.
extern Runtime& runtime;

// Set while a program is calling one of PyTorch's kernels on this thread.
struct CustomCallContext {
  bool is_active = false;
  cuda::Handle stream = cuda::kDefaultStream;
  int64_t cuda_capability = 0;
};

namespace cuda {
class GraphCapture;
class Rehearsal;
}  // namespace cuda

// It has no destructor, which would make each access check whether it has been constructed.
struct ThreadState {
  int64_t id = 0;            // See `thread_id`.
  bool is_compiler = false;  // It runs lowerings, which may not use the device.
  bool is_shielded = false;  // See base/python.h.
  int overwriting = 0;       // See `Overwriting`.
  Tape* capture = nullptr;   // Its ops go there while it captures a function.
  CustomCallContext custom_call;
  c10::IntArrayRef launch_integers;  // Those of the program that it is launching.
  c10::IntArrayRef launch_floats;
  cuda::GraphCapture* graph_capture = nullptr;
  cuda::Rehearsal* rehearsal = nullptr;
};

extern constinit thread_local ThreadState this_thread;

// The native one, by which Python knows whose an error is.
int64_t thread_id();

inline bool is_capturing() { return this_thread.capture != nullptr; }
inline Tape& current_tape() { return is_capturing() ? *this_thread.capture : runtime.tape; }

void check_not_forked();

// Holds the device lock, unless the thread is capturing a function, which touches nothing shared.
class DeviceLock {
 public:
  DeviceLock();
  void release();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

// Waits for the device lock without the GIL, which its holder may need.
void lock_device();

// Waits for a rehearsal to end, and kills the compiler's process if it may hold a GPU's memory.
// Says whether there was either.
bool take_memory_from_compiler();

// For work that changes nothing if it runs out of memory. A job that fits without a compile beside
// it must never fail for one.
template <class Work>
auto before_the_compiler(const Work& work) {
  try {
    return work();
  } catch (const c10::OutOfMemoryError&) {
    if (!take_memory_from_compiler()) throw;
  }
  return work();
}

// Has Python raise this thread's urgent errors, if there are any.
void raise_due_errors();

}  // namespace xla_lite
