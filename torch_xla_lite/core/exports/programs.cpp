// For Python: guards, their programs, and the calls that XLA makes.
#include <numeric>

#include "cuda/capture.h"
#include "cuda/rehearsal.h"
#include "eager/custom_call.h"
#include "exports/reply.h"
#include "runtime.h"

namespace xla_lite {
namespace {

void set_program(int64_t name, c10::IntArrayRef description, std::unique_ptr<Kernels> kernels) {
  Guard* const guard = runtime.guards.find(name);
  if (guard) guard->program = std::make_shared<Program>(Reader(description), std::move(kernels));
}

int64_t structure_of(const int64_t* path, int64_t count) {
  return std::accumulate(path, path + count, int64_t{0}, structure_after);
}

}  // namespace

// `words` holds the integers as a list, and then the kernel's description.
EXPORT Reply xla_lite_add_known_kernel(int64_t function, const int64_t* words, int64_t count) {
  return reply([&] {
    Reader reader(c10::IntArrayRef(words, count));
    const Words integers = reader.list();
    runtime.known_kernels.add(function, integers, reader);
  });
}

EXPORT Reply xla_lite_add_guard(int64_t name, int64_t trial_runs, const int64_t* words,
                                int64_t count) {
  return reply([&] {
    const DeviceLock lock;
    runtime.guards.add(
        std::make_shared<Guard>(name, trial_runs, Reader(c10::IntArrayRef(words, count))));
  });
}

EXPORT Reply xla_lite_withdraw_guard(int64_t name) {
  return reply([&] {
    const DeviceLock lock;
    const Guard* const guard = runtime.guards.find(name);
    if (!guard) return;
    if (guard->program) wait_for_kernels();  // Python is about to unload them.
    // Its tape may earn a program again.
    HitCount* const hits = runtime.hit_counts.tapes.find(hash_words(guard->words.words));
    if (hits) *hits = {};
    runtime.guards.withdraw(name);
  });
}

// `words` holds two lists: places among a tape's calls, and the plans that have to stand there.
EXPORT Reply xla_lite_trust_guard(int64_t name, const int64_t* words, int64_t count) {
  return reply([&] {
    const DeviceLock lock;
    Guard* const guard = runtime.guards.find(name);
    if (!guard) return;
    Reader reader(c10::IntArrayRef(words, count));
    guard->is_trusted = true;
    guard->trusted_calls = reader.list();
    guard->trusted_plans = reader.list();
  });
}

EXPORT Reply xla_lite_note_stored(int64_t start) {
  return reply([&] {
    const DeviceLock lock;
    runtime.guards.stored_starts.insert(start);
  });
}

EXPORT Reply xla_lite_forget_hits() {
  return reply([] {
    const DeviceLock lock;
    runtime.hit_counts = {};
    const TapeLock of_tape;
    runtime.cut_points = {};
  });
}

EXPORT Reply xla_lite_runs_of_path(const int64_t* path, int64_t count) {
  return reply([&] {
    const DeviceLock lock;
    const Family* const family = runtime.hit_counts.families.find(structure_of(path, count));
    return Words{family ? family->count : 0};
  });
}

EXPORT Reply xla_lite_is_cut_point(const int64_t* path, int64_t count) {
  return reply([&] {
    const TapeLock lock;
    return Words{runtime.cut_points.ends.contains(structure_of(path, count))};
  });
}

EXPORT Reply xla_lite_cut_after(const int64_t* path, int64_t count) {
  return reply([&] {
    const TapeLock lock;
    runtime.cut_points.ends.insert(structure_of(path, count));
  });
}

EXPORT Reply xla_lite_cut_before(int64_t call) {
  return reply([&] {
    const TapeLock lock;
    runtime.cut_points.starts.insert(call);
  });
}

EXPORT Reply xla_lite_wait_for_kernels() { return reply(wait_for_kernels); }

// Waits for the checks of the replays in flight, or with `waits_for_all` for all that is queued.
EXPORT Reply xla_lite_finish_replays(int64_t waits_for_all) {
  return reply([&] {
    const DeviceLock lock;
    if (waits_for_all) {
      const Clock::time_point start = Clock::now();
      wait_for_kernels();
      charge_wait_to_latest_kernels(Seconds(Clock::now() - start).count());
    }
    runtime.replays.verify_all();
  });
}

// Replies with the address of the placeholders' block.
EXPORT Reply xla_lite_open_graph_capture(int64_t placeholder_bytes) {
  return reply([&] {
    this_thread.graph_capture = new cuda::GraphCapture(placeholder_bytes);
    return Words{reinterpret_cast<int64_t>(this_thread.graph_capture->placeholders())};
  });
}

EXPORT Reply xla_lite_close_graph_capture() {
  return reply([] { delete std::exchange(this_thread.graph_capture, nullptr); });
}

// Replies with the address of the zeros.
EXPORT Reply xla_lite_open_rehearsal(int64_t nbytes) {
  return reply([&] {
    this_thread.rehearsal = new cuda::Rehearsal(nbytes);
    return Words{this_thread.rehearsal->zeros()};
  });
}

EXPORT Reply xla_lite_close_rehearsal() {
  return reply([] { delete std::exchange(this_thread.rehearsal, nullptr); });
}

// `words` holds the address and the size of each buffer. Replies with those of the others.
EXPORT Reply xla_lite_end_captured_run(const int64_t* words, int64_t count) {
  return reply([&] {
    std::vector<Extent> buffers;
    for (int64_t i = 0; i < count; i += 2) {
      buffers.push_back({words[i], words[i + 1]});
    }
    Words others;
    for (const Extent& allocation : this_thread.graph_capture->end_run(std::move(buffers))) {
      others.push_back(allocation.start);
      others.push_back(allocation.nbytes);
    }
    return others;
  });
}

// `words` holds as a list the buffer and the size of each result, and then the program. Replies
// with the bytes of its scratch, or with nothing if another run is needed.
EXPORT Reply xla_lite_link_program(int64_t name, int64_t scratch_bytes, int64_t may_try_again,
                                   const int64_t* words, int64_t count) {
  return reply([&] {
    const DeviceLock lock;
    Reader reader(c10::IntArrayRef(words, count));
    const Words results = reader.list();
    std::vector<cuda::GraphCapture::Output> outputs;
    for (size_t i = 0; i < results.size(); i += 2) {
      outputs.push_back({results[i], results[i + 1]});
    }
    auto kernels = this_thread.graph_capture->link(outputs, scratch_bytes, may_try_again != 0);
    if (!kernels) return Words();
    const int64_t needed_bytes = kernels->scratch_bytes();
    set_program(name, reader.rest(), std::move(kernels));
    return Words{needed_bytes};
  });
}

EXPORT Reply xla_lite_link_host_program(int64_t name, HostKernels::Function function,
                                        const int64_t* words, int64_t count) {
  return reply([&] {
    const DeviceLock lock;
    set_program(name, c10::IntArrayRef(words, count), std::make_unique<HostKernels>(function));
  });
}

EXPORT Reply xla_lite_reserve_scratch(int64_t nbytes) {
  return reply([&] {
    const DeviceLock lock;
    runtime.replays.reserve_scratch(nbytes);
  });
}

// For the custom calls of this thread's portable launch. Python keeps the words until it has ended.
EXPORT Reply xla_lite_show_scalars(const int64_t* integers, int64_t integer_count,
                                   const int64_t* floats, int64_t float_count) {
  this_thread.launch_integers = c10::IntArrayRef(integers, integer_count);
  this_thread.launch_floats = c10::IntArrayRef(floats, float_count);
  return {nullptr, 0};
}

// For ffi/custom_call.cpp. Gives an error's message, or null.
EXPORT const char* xla_lite_custom_call(const char* op, const int64_t* words, size_t word_count,
                                        void* const* buffers, size_t buffer_count, void* stream) {
  const Reply outcome = reply([&] {
    if (this_thread.rehearsal) return;
    const std::string name = op;
    const c10::IntArrayRef encoded(words, word_count);
    const c10::ArrayRef<void*> addresses(buffers, buffer_count);
    if (this_thread.graph_capture) {
      this_thread.graph_capture->on_custom_call(name, encoded, addresses, stream);
    } else if (name != "xla_lite::begin" && name != "xla_lite::end") {
      CustomCall(name, encoded).run(addresses, stream);
    }
  });
  return outcome.count < 0 ? static_cast<const char*>(outcome.data) : nullptr;
}

}  // namespace xla_lite
