// The ops that may move data between the host and the device.
#pragma once

#include "recorder.h"
#include "staging.h"

namespace xla_lite {

// While one of these lives, this thread's new tensors are about to be written whole.
struct Overwriting {
  static inline thread_local int depth = 0;
  Overwriting() { ++depth; }
  ~Overwriting() { --depth; }
};

// Copies the bytes that fit, between the storages at these addresses.
inline void copy_storage(const void* from, const void* to) {
  const Turn turn;
  std::unique_lock guard(state.lock);
  Cell *source = cell_at(from), *target = cell_at(to);
  Tape& tape = current_tape();
  if (!source || !target || !has_value(tape, *source)) return;
  c10::Storage memory;
  if (tape.has_run) {
    guard.unlock();
    if (take_from_xla({{source->value, source->held}})) {
      const PlainKernels plain(hardware);
      memory = resized(source->value->memory, source->nbytes, target->nbytes);
      kernels_in_flight = true;
    } else {
      count_tape(CutReason::kChangeOfRunner);
      tape.needs_xla = true;
    }
    guard.lock();
  }
  copy_bytes(tape, *source, *target);
  if (memory) target->value = std::make_shared<Value>(std::move(memory));
}

// Storages are copied as byte tensors. A copy of a whole one keeps the type of what it holds.
inline bool copy_whole_storage(const at::Tensor& target, const at::Tensor& source) {
  for (const at::Tensor* side : {&target, &source})
    if (side->scalar_type() != at::kByte || side->dim() != 1 || side->numel() == 0) return false;
  std::unique_lock guard(state.lock);
  const Place to(*target.unsafeGetTensorImpl()), from(*source.unsafeGetTensorImpl());
  if (target.numel() != source.numel() || to.cell->held || !to.covers_cell() || !from.covers_cell() ||
      !has_value(current_tape(), *from.cell))
    return false;
  guard.unlock();
  return copy_storage(source.storage().data(), target.storage().data()), true;
}

inline Place place_of(const at::Tensor& tensor) {
  std::lock_guard guard(state.lock);
  return Place(*tensor.unsafeGetTensorImpl());
}

// Whether nothing has written the storage, and this tensor is all of it.
inline bool is_new(const at::Tensor& tensor) {
  const Place place = place_of(tensor);
  return place.covers_cell() && !has_value(state.tape, *place.cell) && !flags_of(*place.tensor);
}

// Whether a copy between our tensor and this other one need not pass through the host.
inline bool shares_the_gpu(const at::Tensor& ours, const at::Tensor& other) {
  return first_tier.is_on && !capturing() && other.is_cuda() && other.device() == hardware && other.dtype() == ours.dtype() &&
         c10::impl::VirtualGuardImpl(hardware.type()).getStream(hardware).id() == 0;
}

// Gives a new tensor its value without recording, so any thread may do so at any time.
inline void upload(const at::Tensor& target, const at::Tensor& given) {
  constexpr size_t kSmallBytes = 1 << 20;
  if (!state.started) ask_python("start");
  const Place place = place_of(target);
  const Layout layout = Layout::of(*place.tensor);
  const PlainKernels plain(hardware);
  const auto copy_on = [&](c10::Device device, const at::Tensor& source, bool is_ours = false) {
    return make_tensor(allocate(device, target.nbytes()), layout, 0).copy_(source, /*non_blocking=*/is_ours);
  };
  const bool is_shadowed = can_be_shadowed(layout.dtype, target.nbytes());
  // A copy from memory of our own need not wait for the GPU, and the CPU converts the dtype.
  const bool is_copied = is_shadowed || (given.is_cpu() && hardware.is_cuda() && (target.nbytes() <= kSmallBytes || given.dtype() != target.dtype()));
  const at::Tensor source = is_copied ? copy_on(c10::kCPU, given) : given;
  if (!first_tier.is_on) {
    Stack stack{target, source, false};
    call_python(python_op("transfer"), &stack);
  } else {
    if (state.has_garbage()) ask_python("collect");
    const bool is_staged = hardware.is_cuda() && source.is_cpu() && target.nbytes() > kSmallBytes && layout.describes(source) &&
                           !flags_of(*source.unsafeGetTensorImpl()) && source.const_data_ptr() && Staging::is_pageable(source, hardware);
    auto value = std::make_shared<Value>(is_staged ? allocate(hardware, target.nbytes()) : copy_on(hardware, source, is_copied).storage());
    if (is_staged) staging.upload(value->memory, source);
    kernels_in_flight = true;
    std::lock_guard guard(state.lock);
    // This is how a storage is loaded, which gets its type from its first use.
    const bool is_raw = layout.dtype == at::kByte && layout.sizes.size() == 1;
    place.cell->held = is_raw ? nullptr : std::make_shared<Layout>(layout);
    place.cell->value = std::move(value);
    if (state.xla_ran_last && !is_raw) give_to_xla(*place.cell->value, place.cell->held);  // A guess may need it.
    if (given.is_cpu()) ++first_tier.totals[Total::kUploads], first_tier.totals[Total::kUploadedBytes] += target.nbytes();
  }
  if (is_shadowed) place.cell->shadow = source.storage();
  // Too large for a shadow, as a graph's edges are. Their bounds spare a step the wait for its checks.
  if (!is_shadowed && keeps_shadows && (layout.dtype == at::kLong || layout.dtype == at::kInt) && source.dtype() == target.dtype()) {
    const auto [least, greatest] = unexpanded(source).aminmax();
    place.cell->extremes.emplace_back(hash_of_any_view(target), least.item<double>(), greatest.item<double>());
  }
}

// Calls `use` with the tensor in PyTorch's own memory. False if Python has to ask XLA for it.
template <class Use>
bool read_without_xla(const at::Tensor& tensor, Use use, bool is_for_host = true) {
  if (capturing() || tensor.numel() == 0) return false;
  check_dtype(tensor.scalar_type());
  const Place place = place_of(tensor);
  const Cell& cell = *place.cell;
  const bool is_known = cell.shadow && first_tier.is_on;
  if (!is_known && is_pending(state.tape, cell) && finish_on_kernels(CutReason::kHostRead)) raise_due_errors();
  if (!is_known && !(cell.value && cell.value->memory)) return false;
  double seconds = 0;
  {
    const PlainKernels plain(hardware);
    const Stopwatch stopwatch(seconds);
    use(make_tensor(is_known ? cell.shadow : cell.value->memory, Layout::with_flags_of(*place.tensor), place.offset));
  }
  if (is_known || !is_for_host) return true;
  if (hardware.is_cuda()) seconds_of_latest_kernels() += seconds;
  if (first_tier.reports_reads) ask_python("observe_read", {seconds});
  std::lock_guard guard(state.lock);
  ++first_tier.totals[Total::kDownloads], first_tier.totals[Total::kDownloadedBytes] += tensor.nbytes();
  return true;
}

// Brings a tensor's value to PyTorch's memory, if it can be there.
inline void borrow(const at::Tensor& tensor) {
  const Place place = place_of(tensor);
  if (!place.cell || place.cell->shadow) return;
  if (is_pending(state.tape, *place.cell)) cut(CutReason::kHostRead);
  if (place.cell->value) take_from_xla({{place.cell->value, place.cell->held}});
  raise_due_errors();
}

inline void item(const c10::OperatorHandle& op, Stack* stack) {
  const Turn turn;
  const at::Tensor self = stack->back().toTensor();
  if (!read_without_xla(self, [&](const at::Tensor& x) { stack->back() = x.item(); })) record(op, stack);
}

inline void copy_(const c10::OperatorHandle& op, Stack* stack) {
  check_not_forked();
  c10::IValue* const arguments = &stack->end()[-3];
  const at::Tensor target = arguments[0].toTensor(), source = arguments[1].toTensor();
  const auto done = [&] { torch::jit::drop(*stack, 2); };
  TORCH_CHECK(!target._is_zerotensor(), "ZeroTensors are immutable. Clone this one before writing it.");
  if (source.unsafeGetTensorImpl()->is_wrapped_number()) return record(op, stack);
  if (target.device().type() == source.device().type())
    return target.is_same(source) || copy_whole_storage(target, source) ? done() : record(op, stack);
  const Overwriting overwriting;
  static const auto transfer = python_op("transfer");
  if (source.device().type() == kDeviceType) {
    const Turn turn;
    const bool stays = shares_the_gpu(source, target);
    if (stays) borrow(source), kernels_in_flight = true;
    const auto download = [&](const at::Tensor& x) { target.copy_(x.dtype() == target.dtype() ? x : x.cpu()); };
    return !target.is_meta() && read_without_xla(source, download, !stays) ? done() : call_python(transfer, stack);
  }
  const at::Tensor given = [&] {
    const PlainKernels plain(c10::kCPU);
    return (shares_the_gpu(target, source) ? source : source.cpu()).expand(target.sizes());
  }();
  if (target.numel() == 0) return done();
  if (capturing()) return call_python(transfer, stack);
  // The order of a write among the recorded ops matters, so it is recorded too.
  const bool is_direct = is_new(target);
  const at::Tensor fresh = is_direct ? target : at::Tensor(at::detail::empty_generic(target.sizes(), c10::GetAllocator(kDeviceType), kKeys, target.scalar_type(), {}));
  upload(fresh, given);
  if (is_direct) return done();
  arguments[1] = fresh;
  record(op, stack);
}

// An optimizer's first step makes its state from zeros. If those are inputs, as the state is in
// every later step, one program serves all steps.
inline void zero_(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor& self = stack->back().toTensor();
  if (capturing() || self.numel() == 0 || !state.tape.uploads_zeros || !is_new(self)) return record(op, stack);
  const Overwriting overwriting;
  const PlainKernels plain(hardware);
  if (!first_tier.is_on) return upload(self, at::Tensor(at::detail::empty_cpu({}, self.scalar_type())).zero_().expand(self.sizes()));
  const Place place = place_of(self);
  auto value = std::make_shared<Value>(zeros(hardware, place.cell->nbytes));
  kernels_in_flight = true;
  std::lock_guard guard(state.lock);
  place.settle_type();
  place.cell->value = std::move(value);
}

}  // namespace xla_lite
