#include "cuda/rehearsal.h"

#include <c10/util/ScopeExit.h>

#include "runtime.h"

namespace xla_lite::cuda {

Rehearsal::Rehearsal(int64_t nbytes) : lock_(runtime.rehearsal_lock) {
  runtime.has_rehearsed = true;
  const Context context(runtime.settings.hardware.index());
  CUDA_CALL(cuMemAlloc_v2, &zeros_, static_cast<size_t>(nbytes));
  auto free_on_error = c10::make_scope_exit([this] { CUDA_TRY(cuMemFree_v2, zeros_); });
  CUDA_CALL(cuMemsetD8_v2, zeros_, uint8_t{0}, static_cast<size_t>(nbytes));
  wait_for_kernels();  // XLA's stream does not wait for ours.
  free_on_error.release();
}

Rehearsal::~Rehearsal() {
  const Context context(runtime.settings.hardware.index());
  CUDA_TRY(cuMemFree_v2, zeros_);
}

}  // namespace xla_lite::cuda
