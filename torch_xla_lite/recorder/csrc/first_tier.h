// Who runs the tape.
//
// Note [The first tier]
// While a tape's calls are those of one that XLA has a program for, they are only recorded. At the
// first call that is not, the tape so far is replayed on PyTorch's kernels, and from then on each
// call runs as it is recorded. Such a tape is cut in the same places, and counted. Python's policy
// hears of those that repeat, and says which tapes to expect from then on.
#pragma once

#include <unordered_set>

#include "buckets.h"
#include "replay.h"

// Python's, without its header. A thread that waits for its turn must not keep the GIL.
extern "C" {
__attribute__((weak)) int PyGILState_Check();
__attribute__((weak)) void* PyEval_SaveThread();
__attribute__((weak)) void PyEval_RestoreThread(void*);
}

namespace xla_lite {

// One user's thread at a time records and runs. Unlike the state's lock, this may be held in Python.
class Turn {
 public:
  static inline thread_local bool is_worker = false;

  Turn() {
    if (capturing()) return;
    check_not_forked();
    TORCH_CHECK(!is_worker, "A lowering works on JAX arrays; it cannot use xla_lite tensors.");
    if (guard_.try_lock()) return;
    void* const thread = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    guard_.lock();
    if (thread) PyEval_RestoreThread(thread);
  }

  void end() {
    if (guard_) guard_.unlock();
  }

 private:
  static inline auto& mutex_ = *new std::recursive_mutex;
  std::unique_lock<std::recursive_mutex> guard_{mutex_, std::defer_lock};
};

// Of one tape, or of all that have one structure.
struct Sightings {
  int64_t count = 0, next_count = 0;
  double seconds = 0, next_seconds = 0;

  bool add(double more) { return ++count, seconds += more, count >= next_count && seconds >= next_seconds; }
};

struct Family {
  Sightings unserved;  // The runs at sizes that are rare, and in no bucket.
  int64_t count = 0, sizes = 0;

  // Its last run.
  Clock::time_point start;
  std::weak_ptr<Bucket> bucket;
  bool was_padded = false;
};

// A table that drops its oldest entry.
template <class Entry>
struct Recent {
  static constexpr size_t kMaxEntries = 1 << 16;

  std::unordered_map<int64_t, Entry> entries;
  std::deque<int64_t> by_age;

  Entry* find(int64_t name) {
    const auto hit = entries.find(name);
    return hit == entries.end() ? nullptr : &hit->second;
  }

  Entry& operator[](int64_t name) {
    if (Entry* const known = find(name)) return *known;
    if (by_age.size() == kMaxEntries) entries.erase(by_age.front()), by_age.pop_front();
    return by_age.push_back(name), entries[name];
  }
};

// Changed under the state's lock.
struct FirstTier {
  std::atomic<bool> is_on = false;
  bool reports_reads = false;
  int64_t first_report = 2;  // The sighting at which Python first hears of a tape.
  std::unordered_map<int64_t, std::shared_ptr<Expected>> expected;
  std::unordered_map<int64_t, std::shared_ptr<Bucket>> buckets;
  std::unordered_set<int64_t> stored;  // The first calls of the tapes on disk, or their structures.
  Recent<Sightings> sightings;
  Recent<Family> families;
  int64_t last_tape = 0;
  std::array<int64_t, Total::kCount> totals{};
  std::array<int64_t, CutReason::kCount> cuts{};
};

inline FirstTier& first_tier = *new FirstTier;

// Adds a block's time to what a tape has cost.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

// A wait for a GPU belongs to the kernels that were queued before it.
inline double& seconds_of_latest_kernels() {
  Sightings* const last = first_tier.sightings.find(first_tier.last_tape);
  return state.tape.has_run || !last ? state.tape.seconds : last->seconds;
}

inline bool goes_to_xla(const Tape& tape) { return !tape.has_run && (tape.needs_xla || !first_tier.is_on); }

// Whether the call with this plan continues a tape that XLA has a program for. Under the lock.
inline bool is_expected(Tape& tape, int64_t plan) {
  if (tape.has_run) return false;
  if (tape.ops == 0) {
    tape.candidates.clear();
    for (const auto& [_, expected] : first_tier.expected)
      if (expected->calls[0] == plan && expected->trial.is_open()) tape.candidates.push_back(expected);
  }
  return std::any_of(tape.candidates.begin(), tape.candidates.end(), [&](const auto& x) { return x->continues(tape.ops, plan); });
}

// The entries from the one that has failed become a tape for XLA, which copes or reports the error.
// Each earlier slot becomes an input or a blank, so that their words still hold.
inline void leave_rest_to_xla(Tape& tape, Replay& replay) {
  const Replay::Position at = replay.position();
  Words words;
  std::vector<Tape::Input> inputs;
  std::vector<int64_t> input_of(at.slots);
  for (size_t slot = 0; slot < at.slots; ++slot) {
    auto& [value, layout, _] = replay.slots[slot];
    words.push_back(value ? Entry::kInput : Entry::kBlank);
    layout->put(words);
    input_of[slot] = inputs.size();
    if (value) inputs.push_back({value, layout, true});
  }
  const int64_t earlier = inputs.size();
  inputs.insert(inputs.end(), tape.inputs.begin() + at.inputs, tape.inputs.end());
  for (Cell* cell : state.cells) {
    if (!cell || cell->tape != tape.id) continue;
    if (cell->slot >= int64_t(at.slots)) {
      if (cell->written < 0) cell->input += earlier - at.inputs;
      continue;
    }
    if (cell->written >= 0) tape.written[std::exchange(cell->written, -1)] = nullptr;
    cell->value = replay.slots[cell->slot].value;
    inputs[cell->input = input_of[cell->slot]].is_dead = false;
  }
  const auto drop = [](Words& list, size_t count) { list.erase(list.begin(), list.begin() + count); };
  drop(tape.words, at.words), drop(tape.offsets, at.offsets), drop(tape.integers, at.integers), drop(tape.floats, at.floats);
  tape.words.insert(tape.words.begin(), words.begin(), words.end());
  tape.inputs = std::move(inputs);
  for (int64_t& site : tape.step_start) site -= at.offsets;
  drop(tape.calls, replay.calls_run());
  first_tier.totals[Total::kOps] += replay.calls_run();
  tape.ops -= replay.calls_run();
  tape.needs_xla = true;
}

// Runs what has only been recorded. False if the tape has to go to XLA after all.
inline bool catch_up() {
  Tape& tape = state.tape;
  if (tape.has_run || goes_to_xla(tape)) return tape.has_run;
  if (tape.words.empty()) return state.has_run_kernels = tape.has_run = true;
  std::vector<Held> inputs;
  for (const Tape::Input& input : tape.inputs) inputs.push_back({input.value, input.layout});
  const int64_t id = tape.id, ops = tape.ops;
  const bool has_inputs = take_from_xla(std::move(inputs));
  if (tape.id != id || tape.ops != ops) return catch_up();  // A signal handler has used the device.
  if (!has_inputs) return tape.needs_xla = true, false;
  std::unique_lock guard(state.lock);
  Replay replay(tape);
  for (const Cell* cell : state.cells)
    if (cell && cell->tape == tape.id) replay.keep(cell->slot);
  for (size_t i = 0; i < tape.inputs.size(); ++i) replay.slots[replay.inputs[i]].value = std::move(tape.inputs[i].value);
  guard.unlock();
  try {
    const Stopwatch stopwatch(tape.seconds);
    replay.run_all();
  } catch (const std::exception& error) {
    guard.lock();
    for (size_t i = replay.position().inputs; i < tape.inputs.size(); ++i) tape.inputs[i].value = replay.slots[replay.inputs[i]].value;
    leave_rest_to_xla(tape, replay);
    state.has_run_kernels = true;
    if (!dynamic_cast<const c10::Error*>(&error)) throw;  // It may be Ctrl-C.
    return false;
  }
  guard.lock();
  for (Cell* cell : tape.written)
    if (cell) cell->value = replay.slots[cell->slot].value;
  tape.candidates.clear(), tape.plans.clear();
  return state.has_run_kernels = tape.has_run = true;
}

// Times a tape for the trials of its exact programs, and says whether it has any. Under the lock.
// Unless it `is_exact`, the first tier or a bucket runs it.
inline bool note_for_trials(const Tape& tape, bool is_exact) {
  bool has_any = false;
  for (const auto& [_, expected] : first_tier.expected) {
    if (!expected->trial.is_held() || !expected->fits(tape)) continue;
    if (expected->last_start) expected->trial.note(expected->was_in_xla, Seconds(tape.start - *expected->last_start).count());
    expected->last_start = tape.start, expected->was_in_xla = is_exact, has_any = true;
  }
  return has_any;
}

// What the policy is to hear of one run of a tape.
class Reports {
 public:
  // Under the lock.
  Reports(const Tape& tape, const Binding* binding) : structure_(tape.structure) {
    // Once it has a program, a run that does not fit that is counted afresh.
    const auto& all = first_tier.expected;
    name_ = hash_words(tape.words) ^ std::count_if(all.begin(), all.end(), [&](const auto& x) { return x.second->words == tape.words; });
    if (!tape.ops || note_for_trials(tape, false)) return;  // A program that has lost earns no other.
    Sightings& seen = first_tier.sightings[first_tier.last_tape = name_];
    Family& family = first_tier.families[structure_];
    ++family.count, family.sizes += seen.count == 0;
    const bool is_padded = !tape.has_run, is_usual = seen.count >= kUsual && seen.count * kUsual >= family.count;
    const double seconds = is_padded ? kShareOfPadding * Seconds(Clock::now() - tape.start).count() : tape.seconds;
    const auto report = [&](int64_t name, const Sightings& x) { return Stack{name, pack(tape, live_slots(tape)), x.count, x.seconds}; };
    if (seen.add(seconds) && seen.count >= first_tier.first_report && (is_usual || !is_padded)) of_tape_ = report(name_, seen);
    if (!binding && !is_usual && family.unserved.add(seconds) && family.sizes >= kSizesOfFamily)
      of_family_ = report(structure_, family.unserved);
    if (const auto last = family.bucket.lock())
      if (const auto is_won = last->expected.trial.note(family.was_padded, Seconds(tape.start - family.start).count()))
        verdict_ = {last->name, *is_won};
    family.start = tape.start, family.bucket = binding ? binding->bucket : nullptr, family.was_padded = is_padded;
  }

  void send() {
    if (!verdict_.empty()) ask_python("judge", std::move(verdict_));
    if (!of_tape_.empty()) ask("consider", of_tape_, [&]() -> Sightings& { return first_tier.sightings[name_]; });
    if (!of_family_.empty()) ask("consider_sizes", of_family_, [&]() -> Sightings& { return first_tier.families[structure_].unserved; });
  }

 private:
  // A size is usual once it has come this often, and is one in so many of its family's runs.
  static constexpr int64_t kUsual = 8, kSizesOfFamily = 3;
  static constexpr double kShareOfPadding = 0.25;  // What an exact program would save.

  static void ask(const char* name, Stack& report, auto sightings) {
    const Words reply = ask_python(name, std::move(report));
    enum { kNextCount, kNextMicroseconds };
    std::lock_guard guard(state.lock);
    sightings().next_count = reply[kNextCount], sightings().next_seconds = reply[kNextMicroseconds] / 1e6;
  }

  int64_t name_, structure_;
  Stack of_tape_, of_family_, verdict_;
};

// Ends a tape that has run.
inline void count_tape(int64_t reason) {
  Tape& tape = state.tape;
  std::unique_lock guard(state.lock);
  Reports reports(tape, fitting_bucket(tape));
  first_tier.totals[Total::kTapes] += tape.ops > 0, first_tier.totals[Total::kOps] += tape.ops;
  first_tier.totals[Total::kMicroseconds] += tape.seconds * 1e6;
  first_tier.cuts[reason] += tape.ops > 0;
  for (Cell* cell : tape.written)
    if (cell) cell->written = -1;
  tape = Tape{.id = ++state.last_tape};
  state.xla_ran_last = false;
  const bool has_garbage = state.has_garbage() || state.evicted_plans.size() > Caches::kMaxPlans / 8;
  guard.unlock();
  if (has_garbage) ask_python("collect");
  reports.send();
}

// Ends the tape on PyTorch's kernels, unless XLA has a program for it or has to make one.
inline bool finish_on_kernels(int64_t reason) {
  Tape& tape = state.tape;
  if (tape.words.empty()) return tape.has_run = false;
  if (!tape.has_run && !goes_to_xla(tape)) {
    std::unique_lock guard(state.lock);
    for (const auto& expected : tape.candidates)
      if (expected->fits(tape)) return false;
    const Binding* const binding = fitting_bucket(tape);
    if (binding && tape.is_counted) return false;
    if (binding && binding->bucket->expected.trial.is_open()) {
      Reports reports(tape, binding);
      tape.is_counted = true;
      guard.unlock();
      return reports.send(), finish_on_kernels(reason);  // A signal handler may have used the device.
    }
  }
  return catch_up() && (count_tape(reason), true);
}

inline void cut(int64_t reason) {
  if (!finish_on_kernels(reason)) ask_python("cut", {reason});
}

// Ends the tape for XLA. Each written cell that is still alive gets the id of its future buffer.
// The caller holds the lock.
inline void seal() {
  Tape& tape = state.tape;
  TORCH_INTERNAL_ASSERT(!tape.has_run);
  if (!tape.is_counted) note_for_trials(tape, true);
  if (const Binding* binding = tape.is_counted ? fitting_bucket(tape) : nullptr) tape.bucket = binding->described();
  for (const Tape::Input& input : tape.inputs) give_to_xla(*input.value, input.layout);
  wait_for_kernels();
  const Words live = live_slots(tape);
  Words outputs;
  for (Cell* cell : tape.written) {
    if (!cell) continue;
    cell->value = std::make_shared<Value>(++state.last_buffer);
    outputs.push_back(state.last_buffer);
    cell->written = -1;
  }
  queue(tape, live, outputs);
  for (const Tape::Input& input : tape.inputs)
    if (input.is_dead) input.value->buffer = kNoBuffer;  // Python drops it after the run.
  state.xla_ran_last |= tape.ops > 0;
  state.has_sealed_unchecked |= tape.is_unchecked;
  tape = Tape{.id = ++state.last_tape};
}

}  // namespace xla_lite
