// The core's one translation unit, and the C functions that bindings.py calls.
//
// The core holds what PyTorch accepts only from C++, and the cache-hit path of recording. It knows
// no op's mathematics, and includes neither Python.h nor XLA.
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>

#include "custom_call.h"
#include "mailbox.h"
#include "overrides.h"

namespace xla_lite {
namespace {

struct Reply {
  const void* data;
  int64_t count;  // Of words, or -1 if data is an error message.
};

// Runs `body` for Python. The reply stays valid until this thread's next call.
template <class Body>
Reply reply(Body body) noexcept {
  thread_local Words words;
  thread_local std::string error;
  try {
    words = body();
    return {words.data(), int64_t(words.size())};
  } catch (const c10::Error& exception) {
    error = exception.what_without_backtrace();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  return {error.c_str(), -1};
}

template <class Body>
Reply locked_reply(Body body) noexcept {
  return reply([&] {
    std::lock_guard guard(state.lock);
    check_not_forked();
    return body();
  });
}

// The address of a deregistered op's schema can come back as another op's.
struct ForgetDeregistered final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    std::lock_guard guard(state.lock);
    caches.ops.erase(&op.schema());
  }
};

void claim(const std::string& name, c10::DispatchKey key, torch::CppFunction kernel) {
  library(name.substr(0, name.find("::")), key).impl(name.c_str(), std::move(kernel));
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) Reply

EXPORT xla_lite_install(uint64_t dtypes) {
  return reply([&] {
    TORCH_CHECK(!at::isPrivateUse1HooksRegistered(), "another library has registered its hooks");
    supported_dtypes = dtypes;
    c10::SetAllocator(kDeviceType, new Allocator);
    c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    register_kernels();
    (new torch::Library(torch::Library::FRAGMENT, "xla_lite", std::nullopt, __FILE__, __LINE__))
        ->def("default_generator", [] { return default_generator(); });
    new auto(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<ForgetDeregistered>()));
    pthread_atfork([] { state.lock.lock(), garbage.lock.lock(); }, [] { garbage.lock.unlock(), state.lock.unlock(); },
                   [] { state.forked = state.started, garbage.lock.unlock(), state.lock.unlock(); });
    return Words();
  });
}

EXPORT xla_lite_start() {
  return locked_reply([] { return state.started = true, Words(); });
}

// Before 3.14, an exiting Python ends a daemon thread that wants the GIL back by unwinding its
// stack, which aborts the process if torch or XLA is on it. Such a thread sleeps instead.
EXPORT xla_lite_park_late_threads() {
  static const std::terminate_handler usual = std::set_terminate([] {
    while (gettid() != getpid() && !std::current_exception()) pause();
    usual();
  });
  return {nullptr, 0};
}

// Our own threads are mostly inside jaxlib, whose destructors would then run without the GIL. glibc
// calls a cleanup handler that lies off the stack before it unwinds the first frame.
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*);
EXPORT xla_lite_park_before_unwinding() {
  static thread_local _pthread_cleanup_buffer* handler;  // So that it is no leak.
  handler = new _pthread_cleanup_buffer;
  _pthread_cleanup_push(handler, [](void*) { while (true) pause(); }, nullptr);
  return {nullptr, 0};
}

// Raises one flag, and spins until the other is raised or the time is up. ctypes has released the
// GIL by now, so the thread that sees the flag finds it free, and neither has to be woken.
EXPORT xla_lite_hand_over(std::atomic<int>* raised, std::atomic<int>* awaited, int microseconds) {
  const auto deadline = Clock::now() + std::chrono::microseconds(microseconds);
  *raised = 1;
  while (!*awaited && Clock::now() < deadline) sched_yield();
  return {nullptr, 0};
}

EXPORT xla_lite_claim(const char* name) {
  return reply([&] { return claim(name, c10::DispatchKey::PrivateUse1, boxed<&record>()), Words(); });
}

EXPORT xla_lite_claim_autocast(const char* name, int64_t policy) {
  return reply([&] {
    claim(name, c10::DispatchKey::AutocastPrivateUse1,
          policy == Autocast::kLowPrecision ? boxed<&autocast<Autocast::kLowPrecision>>()
          : policy == Autocast::kFloat32    ? boxed<&autocast<Autocast::kFloat32>>()
                                            : boxed<&autocast<Autocast::kWidest>>());
    return Words();
  });
}

EXPORT xla_lite_set_max_pending_ops(int64_t count) {
  return locked_reply([&] { return max_pending_ops = count, Words(); });
}

// Has the next op cut first, or withdraws that.
EXPORT xla_lite_arm(int64_t armed) {
  return locked_reply([&] { return state.tape.armed = armed && state.tape.ops, Words(); });
}

EXPORT xla_lite_begin_step() {
  return locked_reply([] {
    if (state.tape.step_start.empty()) state.tape.step_start.push_back(state.tape.offsets.size());
    return Words();
  });
}

EXPORT xla_lite_take_unchecked() {
  return locked_reply([] {
    return Words{std::exchange(state.has_sealed_unchecked, false), state.tape.is_unchecked && !state.tape.has_run};
  });
}

EXPORT xla_lite_leave_unchecked() {
  return locked_reply([] { return state.tape.is_unchecked = true, Words(); });
}

EXPORT xla_lite_report_beginning() {
  return locked_reply([] { return state.tape.reports_beginning = true, Words(); });
}

// Lasts until the next cut at the longest.
EXPORT xla_lite_upload_zeros(int64_t uploads) {
  return locked_reply([&] { return state.tape.uploads_zeros = uploads, Words(); });
}

// Has Python describe each op again.
EXPORT xla_lite_forget_ops() {
  return locked_reply([] { return caches.ops.clear(), Words(); });
}

// Replies with how the tape has ended, and if for XLA, with a hash of it.
EXPORT xla_lite_seal() {
  return reply([] {
    const Turn turn;
    if (finish_on_kernels(CutReason::kNone)) return Words{Ending::kOnKernels, 0};
    std::lock_guard guard(state.lock);
    if (state.tape.words.empty()) return wait_for_kernels(), queue_news(), Words{Ending::kEmpty, 0};
    const int64_t hash = state.tape.is_counted ? state.tape.structure : hash_words(state.tape.words);
    return seal(), Words{Ending::kForXla, hash};
  });
}

// Hands over dead and new buffers without ending the tape, and replies with whether there were any.
EXPORT xla_lite_collect() {
  return locked_reply([] {
    const bool any = has_news();
    if (any) wait_for_kernels(), queue(Tape{}, {}, {});
    return Words{any};
  });
}

EXPORT xla_lite_mark_worker() { return reply([] { return Turn::is_worker = true, Words(); }); }

// `gpu` is an ordinal, or -1 for the CPU.
EXPORT xla_lite_set_first_tier(int64_t is_on, int64_t gpu, int64_t capability, int64_t first_report,
                               int64_t reports_reads, int64_t shadows) {
  return reply([&] {
    const Turn turn;
    std::lock_guard guard(state.lock);
    if (is_on && gpu >= 0) hardware = c10::Device(c10::kCUDA, gpu), cuda_capability = capability;
    first_tier.is_on = is_on, first_tier.first_report = first_report, first_tier.reports_reads = reports_reads;
    keeps_shadows = shadows;
    first_tier.sightings = {}, first_tier.families = {};
    return Words();
  });
}

// `words` holds the lists of an Expected. With none, it withdraws what has this name.
EXPORT xla_lite_expect(int64_t name, int64_t takes_any, int64_t trial_runs, const int64_t* words, int64_t count) {
  return locked_reply([&] {
    Reader reader({words, size_t(count)});
    if (const auto old = first_tier.expected.extract(name)) {  // It may earn a program again.
      if (Sightings* seen = first_tier.sightings.find(hash_words(old.mapped()->words))) *seen = {};
    }
    if (count == 0) return Words();
    first_tier.expected[name] = std::make_shared<Expected>(Expected{reader.list(), reader.list(), reader.list(), reader.list(), reader.list(), bool(takes_any), Trial(trial_runs)});
    return Words();
  });
}

// With no words, it withdraws the bucket of this name.
EXPORT xla_lite_expect_bucket(int64_t name, int64_t trial_runs, const int64_t* words, int64_t count) {
  return locked_reply([&] {
    first_tier.buckets.erase(name);
    if (count) first_tier.buckets[name] = std::make_shared<Bucket>(name, trial_runs, Reader({words, size_t(count)}));
    return Words();
  });
}

EXPORT xla_lite_note_stored(int64_t first_call) {
  return locked_reply([&] { return first_tier.stored.insert(first_call), Words(); });
}

// Its structure's id, then as lists its key, results and answer, and each of its checked ranges.
// Nothing if it has been evicted.
EXPORT xla_lite_describe_plan(int64_t id) {
  return locked_reply([&] {
    const auto plan = caches.find(id);
    if (!plan) return Words();
    std::vector<Words> lists{plan->signature.key, {}, plan->answer()};
    plan->put_results(lists[1]);
    lists.insert(lists.end(), plan->checked_ranges.begin(), plan->checked_ranges.end());
    Words out{plan->structure};
    for (const Words& list : lists) out.push_back(list.size()), out.insert(out.end(), list.begin(), list.end());
    return out;
  });
}

EXPORT xla_lite_totals() {
  return locked_reply([] {
    Words out(first_tier.totals.begin(), first_tier.totals.end());
    out.insert(out.end(), first_tier.cuts.begin(), first_tier.cuts.end());
    out[Total::kDownloads] += scalar_downloads;
    if (state.tape.has_run) out[Total::kOps] += state.tape.ops;
    return out;
  });
}

EXPORT xla_lite_wait_for_kernels() {
  return reply([] {
    const Turn turn;
    const Stopwatch stopwatch(seconds_of_latest_kernels());
    return kernels_in_flight = true, wait_for_kernels(), Words();
  });
}

EXPORT xla_lite_age_retired(int64_t all) { return reply([&] { return retired.age(all), Words(); }); }

// `words` holds the layout of the elements at `data`, then the new shape as a list.
EXPORT xla_lite_refit(int64_t gpu, void* data, const int64_t* words, int64_t count) {
  return reply([&] {
    Reader reader({words, size_t(count)});
    const Layout elements = Layout::read(reader);
    const c10::Device device = gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu);
    return Words{reinterpret_cast<int64_t>(as_dlpack(refitted(c10::DataPtr(data, device), elements, reader.list())))};
  });
}

// For when updates have not taken place on the device.
EXPORT xla_lite_forget_shadows() {
  return reply([] {
    const Turn turn;
    std::lock_guard guard(state.lock);
    for (Cell* cell : state.cells)
      if (cell) cell->shadow = {}, cell->extremes.clear();
    return Words();
  });
}

// Replies with the addresses of the two functions of Note [One pool]. The pool keeps what is freed.
EXPORT xla_lite_open_pool(int64_t gpu) {
  return reply([&] {
    const cuda::Context context(gpu);
    cuda::set_pool_figure(gpu, cuda::kReleaseThreshold, UINT64_MAX);
    cuda::small_blocks.gpu = gpu;
    return Words{reinterpret_cast<int64_t>(&cuda::allocate), reinterpret_cast<int64_t>(&cuda::release)};
  });
}

// In the order of MemoryFigure. The limit leaves out what others have taken.
EXPORT xla_lite_pool_figures(int64_t gpu, int64_t resets_peak, int64_t trims) {
  return reply([&] {
    const cuda::Context context(gpu);
    if (resets_peak || trims) cuda::small_blocks.free_all();
    if (trims) CUDA_CALL(cuCtxSynchronize, 0);
    if (resets_peak) cuda::set_pool_figure(gpu, cuda::kUsedPeak, 0);
    if (trims) CUDA_CALL(cuMemPoolTrimTo, cuda::pool(gpu), size_t(0));
    size_t free, total;
    CUDA_CALL(cuMemGetInfo_v2, &free, &total);
    const auto figure = [&](cuda::PoolAttribute attribute) { return int64_t(cuda::pool_figure(gpu, attribute)); };
    return Words{figure(cuda::kUsed) - int64_t(cuda::small_blocks.kept_bytes()), figure(cuda::kUsedPeak), figure(cuda::kReserved), figure(cuda::kReserved) + int64_t(free)};
  });
}

// The bytes of PyTorch's memory that values own, and their peak since the last such call.
EXPORT xla_lite_owned_bytes() {
  return reply([] { return Words{Value::owned_bytes, Value::peak_bytes.exchange(Value::owned_bytes)}; });
}

// For the custom calls of this thread's next launch.
EXPORT xla_lite_show_integers(const int64_t* words, int64_t count, int64_t verifies) {
  return reply([&] { return launch_integers = {Words(words, words + count), bool(verifies)}, Words(); });
}

EXPORT xla_lite_open_mailbox(int64_t gpu) { return reply([&] { return mailbox.open(gpu), Words(); }); }

EXPORT xla_lite_await_mail(int64_t ticket, int64_t microseconds) {
  return reply([&] { return mailbox.await(ticket, std::chrono::microseconds(microseconds)); });
}

// For recorder/ffi/custom_call.cpp.
extern "C" __attribute__((visibility("default")))
const char* xla_lite_call_aten(const char* op, const int64_t* words, size_t count, void* const* buffers, void* stream) {
  const Reply outcome = reply([&] {
    if (op == std::string_view("xla_lite::post")) mailbox.post(words[0], static_cast<int64_t*>(buffers[0]), words[1], stream);
    else run_for_xla(op, {words, count}, buffers, stream);
    return Words();
  });
  return outcome.count < 0 ? static_cast<const char*>(outcome.data) : nullptr;
}

// XLA's compiler is still at work, so the exit must not take its static objects away.
EXPORT xla_lite_skip_destructors() {
  on_exit([](int status, void*) { fflush(nullptr), _exit(status); }, nullptr);
  return {nullptr, 0};
}

EXPORT xla_lite_next_tape() {
  return locked_reply([] {
    if (state.sealed.empty()) return Words();
    Words packed = std::move(state.sealed.front());
    state.sealed.pop_front();
    return packed;
  });
}

// The current tape as it stands, with these tensors as its results: their words in the place of the
// live slots, and their offsets last among the offsets. Reading them is its only change.
EXPORT xla_lite_snapshot(const c10::TensorImpl* const* tensors, int64_t count) {
  return reply([&] {
    const Turn turn;
    std::lock_guard guard(state.lock);
    Tape& tape = current_tape();
    std::vector<Place> places;
    for (int64_t i = 0; i < count; ++i) places.emplace_back(*tensors[i]);
    Words results;
    for (const Place& place : places) {
      if (!tape.has_run || !place.cell || place.cell->value) continue;
      const PlainKernels plain(hardware);  // A blank enters the tape, all of which has run.
      read(tape, place), tape.offsets.pop_back();
      place.cell->value = std::make_shared<Value>(zeros(hardware, place.cell->nbytes));
    }
    for (const Place& place : places) results.push_back(read(tape, place));
    Words packed = pack(tape, results);
    tape.offsets.resize(tape.offsets.size() - count);
    return packed;
  });
}

// Whether a non-empty tensor is pending, its buffer, its offset, whether it covers its storage, and
// the layout of what the storage holds, if that has one yet. With `seals`, a pending tensor gets its
// buffer at once, before another thread can write it again, and XLA gets any value of PyTorch's.
EXPORT xla_lite_locate(const c10::TensorImpl* tensor, int64_t seals) {
  return locked_reply([&] {
    const Place place(*tensor);
    if (!place.cell) return Words{false, kNoBuffer, 0, false};
    const Cell& cell = *place.cell;
    const Tape& tape = current_tape();
    if (seals && is_pending(tape, cell) && !tape.has_run) seal();
    if (seals && cell.value) {
      if (cell.value->memory) place.settle_type(), give_to_xla(*cell.value, cell.held);
      if (has_news()) wait_for_kernels(), queue_news();
    }
    const int64_t buffer = !cell.value ? kNoBuffer : cell.value->buffer == kNoBuffer ? INT64_MAX : cell.value->buffer;
    Words out{is_pending(tape, cell), buffer, place.offset, place.covers_cell()};
    if (cell.held) cell.held->put(out);
    return out;
  });
}

// Makes a buffer the value of a tensor that covers its storage. Raw bytes get their type later.
EXPORT xla_lite_attach(const c10::TensorImpl* tensor, int64_t buffer, int64_t typed) {
  return locked_reply([&] {
    const Place place(*tensor);
    TORCH_INTERNAL_ASSERT(place.cell && place.covers_cell());
    Cell& cell = *place.cell;
    leave_tape(cell);
    cell.value = std::make_shared<Value>(buffer);
    cell.shadow = {}, cell.extremes.clear();
    cell.held = typed ? std::make_shared<Layout>(Layout::of(*tensor)) : nullptr;
    return Words();
  });
}

EXPORT xla_lite_begin_capture(int64_t records_fallbacks) {
  return locked_reply([&] {
    ++state.open_captures;
    if (!captures) captures = new std::deque<Tape>;
    captures->push_back({.id = ++state.last_tape, .records_fallbacks = bool(records_fallbacks)});
    return Words();
  });
}

EXPORT xla_lite_end_capture() {
  return locked_reply([] {
    --state.open_captures;
    captures->pop_back();
    if (captures->empty()) delete std::exchange(captures, nullptr);
    return Words();
  });
}

}  // namespace xla_lite
