// Cells, which say what each storage holds, and the tape that ops on them are recorded to.
//
// One lock guards all of it. Nothing that can take the GIL may happen under that lock, and copying
// or dropping a Tensor can, so this file handles only raw pointers.
#pragma once

#include <array>
#include <bit>
#include <chrono>
#include <deque>
#include <mutex>

#include "layout.h"
#include "trial.h"

namespace xla_lite {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int64_t kNoBuffer = 0;

// Dead buffers, for Python to drop. Values die under the state's lock and outside it.
struct Garbage {
  std::mutex lock;
  Words buffers;
};

inline Garbage& garbage = *new Garbage;

// A storage's bytes in a buffer of XLA's, in PyTorch's memory, or both; see Note [Handing over].
struct Value {
  int64_t buffer = kNoBuffer;
  c10::Storage memory;
  SharedLayout borrowed_as;
  int64_t owned = 0;

  // Of the memory that values own, and the most that it has been.
  static inline std::atomic<int64_t> owned_bytes = 0, peak_bytes = 0;

  explicit Value(int64_t buffer) : buffer(buffer) {}
  explicit Value(c10::Storage own) { set_memory(std::move(own)); }
  ~Value() { set_memory({}), drop_buffer(); }

  void set_memory(c10::Storage storage) {
    const int64_t size = storage && storage.resizable() ? storage.nbytes() : 0;  // Else it is borrowed.
    const int64_t now = owned_bytes += size - std::exchange(owned, size);
    if (now > peak_bytes) peak_bytes = now;
    memory = std::move(storage);
  }

  void drop_buffer() {
    if (buffer == kNoBuffer) return;
    std::lock_guard guard(garbage.lock);
    garbage.buffers.push_back(std::exchange(buffer, kNoBuffer));
  }
};

// What one storage holds: a value, the promise of one on the tape, or nothing yet.
struct Cell {
  int64_t index, nbytes;
  int64_t capture;  // The capture that allocated it, or 0.
  SharedLayout held;  // The value's type: dense over the storage. Null until the first use.
  std::shared_ptr<Value> value;
  c10::Storage shadow;  // See shadows.h.
  Extremes extremes;
  int64_t tape = -1, slot = -1;  // These two and the rest count only on that tape.
  int64_t written = -1, input = -1;  // Its place among the tape's written cells, or else its inputs.
  int64_t first_reader = -1;  // The first plan that read its buffer.
};

struct Plan;
struct Expected;
class Binding;

struct Tape {
  struct Input {
    std::shared_ptr<Value> value;  // Null once the tape has run.
    SharedLayout layout;
    bool is_dead = false;
  };

  int64_t id;
  int64_t thread = 0;  // The one that records it, and gets its errors.
  bool records_fallbacks = false;
  bool is_unchecked = false;  // The host could not tell that all its checks pass.
  int64_t slots = 0;
  Words words;  // The program's identity. The rest may differ between its runs.
  Words offsets, integers, floats, calls;
  std::vector<Input> inputs;
  std::vector<Cell*> written;

  // Who runs it; see first_tier.h.
  bool has_run = false, needs_xla = false, is_counted = false;
  double seconds = 0;
  std::vector<std::shared_ptr<const Plan>> plans;  // Of its calls, until they have run.
  std::vector<std::shared_ptr<const Expected>> candidates;
  std::vector<std::shared_ptr<Binding>> bindings;
  Words bucket;  // The name of the one that is to run it, and the sizes.
  int64_t structure = 0;  // A hash that leaves out the sizes.
  Clock::time_point start;

  // What decides on a cut; see cuts.h.
  int64_t ops = 0, dead_bytes = 0, made_bytes = 0, repeats = 0;
  int64_t last_input = 0, period = 0;  // The call that last read a new input, and that of a loop since.
  int64_t first_repeated = -1, first_repeated_weight = -1;
  bool armed = false;
  Words step_start;  // Among the offsets, if an optimizer's step has begun on it.
  bool differentiates = false;  // The last call was in a backward pass, with gradients off.
  bool reports_beginning = false;  // See runtime/speculation.py.
  bool uploads_zeros = false;  // See zero_ in transfers.h.
};

inline Words live_slots(const Tape& tape) {
  Words live;
  for (const Cell* cell : tape.written)
    if (cell) live.push_back(cell->slot);
  return live;
}

// A tape that XLA has a program for.
struct Expected {
  Words words, calls;
  Words kept;  // The slots that it keeps, in order.
  Words sites, offsets;  // The offsets that it takes for constants.
  bool takes_any;  // XLA is to make whichever program the tape needs.
  Trial trial;
  std::optional<Clock::time_point> last_start;
  bool was_in_xla = false;

  bool continues(size_t position, int64_t plan) const { return position < calls.size() && calls[position] == plan; }

  bool fits(const Tape& tape) const { return tape.words == words && (takes_any || serves(tape)); }

  bool serves(const Tape& tape) const {
    for (size_t i = 0; i < sites.size(); ++i)
      if (tape.offsets[sites[i]] != offsets[i]) return false;
    return std::all_of(tape.written.begin(), tape.written.end(), [&](const Cell* cell) {
      return !cell || std::binary_search(kept.begin(), kept.end(), cell->slot);
    });
  }
};

struct State {
  std::mutex lock;
  std::vector<Cell*> cells;
  Words free_indices;
  Tape tape{.id = 1};
  int64_t last_tape = 1, last_buffer = kNoBuffer;
  Words handed_over;  // For each new buffer of PyTorch's memory, its id and its DLPack tensor.
  Words evicted_plans;  // Python keeps them until the tape that may name them has run.
  int64_t open_captures = 0;
  std::deque<Words> sealed;
  bool started = false, forked = false;
  bool has_sealed_unchecked = false;
  bool has_run_kernels = false;  // Since Python last got a tape.
  bool xla_ran_last = false, errors_are_due = false;

  bool has_garbage() const {
    std::lock_guard guard(garbage.lock);
    return !garbage.buffers.empty();
  }
};

// Never destroyed: tensors outlive static destructors.
inline State& state = *new State;

// While a thread captures a function, its ops go to the innermost of these tapes.
inline thread_local std::deque<Tape>* captures = nullptr;

inline bool capturing() { return captures != nullptr; }
inline Tape& current_tape() { return capturing() ? captures->back() : state.tape; }

inline void check_not_forked() {
  TORCH_CHECK(!state.forked,
              "xla_lite cannot be used in a process forked after the device started. Keep tensors "
              "on the CPU in workers, or start them with the 'spawn' method.");
}

// A data pointer is never mapped. It spells out a cell's index and a byte offset, so a slice of a
// storage, which has a context of its own, still leads to the cell.
constexpr uintptr_t kAddressTag = uintptr_t(1) << 62;
constexpr int kOffsetBits = 40;
constexpr int64_t kMaxBytes = int64_t(1) << kOffsetBits, kMaxCells = kAddressTag >> kOffsetBits;

// Takes the cell off the main tape. What that has read of it is then dead.
inline void leave_tape(Cell& cell) {
  if (std::exchange(cell.tape, -1) != state.tape.id) return;
  if (cell.written >= 0) {
    state.tape.written[std::exchange(cell.written, -1)] = nullptr;
  } else {
    state.tape.inputs[cell.input].is_dead = true;
    state.tape.dead_bytes += cell.nbytes;
  }
}

inline void release_cell(void* context) {
  const std::unique_ptr<Cell> cell(static_cast<Cell*>(context));
  std::lock_guard guard(state.lock);
  leave_tape(*cell);
  state.cells[cell->index] = nullptr;
  state.free_indices.push_back(cell->index);
}

inline void check_size(size_t nbytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, nbytes < size_t(kMaxBytes),
                   OUT_OF_MEMORY " A storage holds under 1 TiB, but ", nbytes,
                   " bytes were asked for.");
}

// The caller holds the lock, and must not drop the result before releasing it.
inline c10::DataPtr new_cell(size_t nbytes) {
  check_not_forked();
  if (nbytes == 0) return {nullptr, kDevice};
  check_size(nbytes);
  if (state.free_indices.empty()) {
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(state.cells.size()) < kMaxCells,
                     OUT_OF_MEMORY " ", kMaxCells, " storages are alive at once.");
    state.free_indices.push_back(state.cells.size());
    state.cells.push_back(nullptr);
  }
  const int64_t index = state.free_indices.back();
  state.free_indices.pop_back();
  auto* cell = new Cell{index, int64_t(nbytes), capturing() ? current_tape().id : 0};
  state.cells[index] = cell;
  return {reinterpret_cast<void*>(kAddressTag | index << kOffsetBits), cell, &release_cell, kDevice};
}

inline Cell* cell_at(const void* data) {
  const uintptr_t index = (reinterpret_cast<uintptr_t>(data) ^ kAddressTag) >> kOffsetBits;
  return index < state.cells.size() ? state.cells[index] : nullptr;
}

// Where a tensor's elements are. An empty tensor has no cell.
struct Place {
  const c10::TensorImpl* tensor;
  Cell* cell = nullptr;
  int64_t offset = 0;

  explicit Place(const c10::TensorImpl& view) : tensor(&view) {
    if (view.numel() == 0) return;
    const auto& storage = view.unsafe_storage();
    const int64_t size = view.itemsize(), needed = (view.storage_offset() + span(view)) * size;
    const void* data = storage ? storage.data() : nullptr;
    const int64_t start = reinterpret_cast<uintptr_t>(data) & (kMaxBytes - 1);
    cell = cell_at(data);
    TORCH_CHECK(cell && needed <= int64_t(storage.nbytes()) && start + needed <= cell->nbytes,
                "A tensor of shape ", view.sizes(), " needs a storage of ", needed,
                " bytes on xla_lite, but its storage has ", cell ? storage.nbytes() : 0,
                ". Resize the storage before using the tensor.");
    TORCH_CHECK(start % size == 0, "Expected a storage slice to start at a multiple of ", size,
                " bytes, but it starts at byte ", start, ". Clone the slice first.");
    TORCH_CHECK(cell->capture == (capturing() ? current_tape().id : 0),
                "A function captured for xla_lite can only use the device tensors that it is given "
                "or makes, and cannot leak them. Pass this tensor of shape ", view.sizes(),
                " as an argument, or return it.");
    offset = view.storage_offset() + start / size;
  }

  bool covers_cell() const {
    return offset == 0 && int64_t(tensor->numel() * tensor->itemsize()) == cell->nbytes &&
           tensor->is_non_overlapping_and_dense();
  }

  // A cell takes its type from its first use, since raw storages are allocated as bytes.
  void settle_type() const {
    if (cell->held) return;
    cell->held = std::make_shared<Layout>(
        covers_cell() ? Layout::of(*tensor)
                      : Layout::flat(tensor->dtype().toScalarType(), cell->nbytes));
  }
};

inline bool has_value(const Tape& tape, const Cell& cell) {
  return cell.value || cell.tape == tape.id;
}

// Whether reading its value takes a cut.
inline bool is_pending(const Tape& tape, const Cell& cell) {
  return cell.tape == tape.id && (!cell.value || cell.written >= 0);
}

// Gives the cell the tape's next slot, as the result of the entry being recorded.
inline void write(Tape& tape, Cell& cell) {
  if (cell.tape == state.tape.id && cell.written < 0) tape.inputs[cell.input].is_dead = true;
  if (!tape.has_run) cell.value = nullptr;
  cell.shadow = {};
  cell.extremes.clear();
  cell.tape = tape.id;
  cell.slot = tape.slots++;
  if (cell.written < 0 && !capturing()) {
    cell.written = tape.written.size();
    tape.written.push_back(&cell);
  }
}

// The slot of the cell's value, which enters the tape if it is not there yet.
inline int64_t read(Tape& tape, Cell& cell) {
  if (cell.tape == tape.id) return cell.slot;
  tape.words.push_back(!cell.value ? Entry::kBlank : Entry::kInput);
  cell.held->put(tape.words);
  if (!cell.value) {
    write(tape, cell);
  } else {
    cell.input = tape.inputs.size();
    tape.last_input = tape.ops, tape.period = 0;
    tape.inputs.push_back({tape.has_run ? nullptr : cell.value, cell.held});
    cell.tape = tape.id;
    cell.slot = tape.slots++;
    cell.first_reader = -1;
  }
  return cell.slot;
}

// The word that stands for a tensor on the tape.
inline int64_t read(Tape& tape, const Place& place) {
  tape.offsets.push_back(place.offset);
  if (!place.cell) return Operand::kNoSlot;
  place.settle_type();
  return read(tape, *place.cell) * 2 + wraps(*place.tensor, place.offset);
}

// Copies the bytes that fit, and keeps their type.
inline void copy_bytes(Tape& tape, Cell& source, Cell& target) {
  if (!source.held) source.held = std::make_shared<Layout>(Layout::flat(at::kByte, source.nbytes));
  const int64_t slot = read(tape, source);
  target.held = source.nbytes == target.nbytes
                    ? source.held
                    : std::make_shared<Layout>(Layout::flat(source.held->dtype, target.nbytes));
  tape.words.insert(tape.words.end(), {Entry::kResize, slot});
  target.held->put(tape.words);
  write(tape, target);
}

// The parts are in the order of TapePart. A tape that has run numbers its inputs in the place of ids.
inline Words pack(const Tape& tape, const Words& live, const Words& outputs = {}, std::array<Words, 4> news = {}) {
  Words inputs, dead_inputs, out;
  for (const Tape::Input& input : tape.inputs) {
    inputs.push_back(input.value ? input.value->buffer : inputs.size() + 1);
    if (input.is_dead) dead_inputs.push_back(inputs.back());
  }
  const auto put = [&](const Words& part) {
    out.push_back(part.size());
    out.insert(out.end(), part.begin(), part.end());
  };
  for (const Words* part : std::initializer_list<const Words*>{&tape.words, &tape.offsets, &tape.integers, &tape.floats,
                                                               &inputs, &dead_inputs, &live, &outputs, &tape.calls})
    put(*part);
  put({tape.thread}), put(Words(tape.armed)), put(tape.step_start), put(tape.bucket);
  for (const Words& part : news) put(part);
  return out;
}

// Hands Python a tape, with all else that it has to hear. No kernel may be in flight.
inline void queue(const Tape& tape, const Words& live, const Words& outputs) {
  std::unique_lock guard(garbage.lock);
  Words dead = std::exchange(garbage.buffers, {});
  guard.unlock();
  const bool may_evict = !state.open_captures && (tape.ops || !state.tape.ops);
  state.sealed.push_back(pack(tape, live, outputs, {std::move(dead), may_evict ? std::exchange(state.evicted_plans, {}) : Words(),
                                                    std::exchange(state.handed_over, {}), Words(std::exchange(state.has_run_kernels, false))}));
}

inline bool has_news() { return state.has_garbage() || !state.handed_over.empty() || state.has_run_kernels; }

inline void queue_news() {
  if (has_news()) queue(Tape{}, {}, {});
}

}  // namespace xla_lite
