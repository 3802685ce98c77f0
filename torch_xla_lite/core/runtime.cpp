#include "runtime.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/python.h"

// Python's, without its header.
extern "C" {
__attribute__((weak)) int PyGILState_Check();
__attribute__((weak)) void* PyEval_SaveThread();
__attribute__((weak)) void PyEval_RestoreThread(void* thread);
}

namespace xla_lite {
namespace {

// The holder may need the GIL.
template <class Mutex>
void lock_without_gil(Mutex& mutex) {
  if (mutex.try_lock()) return;
  void* const python_thread =
      PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  mutex.lock();
  if (python_thread) PyEval_RestoreThread(python_thread);
}

bool await_rehearsal() {
  if (!runtime.has_rehearsed.exchange(false)) return false;
  lock_without_gil(runtime.rehearsal_lock);
  runtime.rehearsal_lock.unlock();
  return true;
}

bool kill_compiler() {
  const int process = runtime.compiler_process.exchange(0);
  if (process == 0) return false;
  kill(-process, SIGKILL);
  siginfo_t ending{};
  waitid(P_PID, process, &ending, WEXITED | WNOWAIT);  // Python reaps it.
  return true;
}

}  // namespace

Runtime& runtime = *new Runtime;
constinit thread_local ThreadState this_thread;

int64_t thread_id() {
  if (this_thread.id == 0) this_thread.id = gettid();
  return this_thread.id;
}

void check_not_forked() {
  TORCH_CHECK(!runtime.is_forked,
              "xla_lite cannot be used in a process forked after the device started. Keep tensors "
              "on the CPU in workers, or start them with the 'spawn' method.");
}

void lock_device() {
  check_not_forked();
  TORCH_CHECK(!this_thread.is_compiler,
              "A lowering works on JAX arrays; it cannot use xla_lite tensors.");
  lock_without_gil(runtime.device_lock);
}

DeviceLock::DeviceLock() {
  if (is_capturing()) return;
  lock_device();
  lock_ = std::unique_lock(runtime.device_lock, std::adopt_lock);
}

void DeviceLock::release() {
  if (lock_) lock_.unlock();
}

bool take_memory_from_compiler() {
  const bool had_rehearsal = await_rehearsal();
  const bool had_process = kill_compiler();
  return had_rehearsal || had_process;
}

void raise_due_errors() {
  if (runtime.errors_are_due) ask_python("deliver");
}

}  // namespace xla_lite
