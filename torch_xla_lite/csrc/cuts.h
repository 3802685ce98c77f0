// When the recorder cuts by itself. Cuts must fall at the same place in every iteration of the
// user's loop, or no program repeats, so a long tape waits for the loop to come round.
#pragma once

#include <c10/core/GradMode.h>

#include "tape.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace xla_lite {

enum CutReason : int64_t { kNoCut, kOptimizerStep, kLoop, kBound, kCheckpoint };

inline int64_t max_pending_ops = 32768;
constexpr int64_t kMaxDeadBytes = int64_t(2) << 30;  // Of buffers that only the tape keeps alive.
constexpr int64_t kCheckpointBytes = int64_t(64) << 20;  // Of results; less is not worth a launch.
constexpr int64_t kBeginningOps = 3;

// Activation checkpointing runs a forward pass again inside the backward pass, with gradients on.
// In one program XLA would merge the two, and keep the activations that the user wants dropped.
inline bool starts_recomputing(Tape& tape) {
  const bool was_differentiating = std::exchange(tape.differentiates, !c10::GradMode::is_enabled());
  return was_differentiating && !tape.differentiates;
}

// Decides for the call about to be recorded.
inline CutReason cut_before(Tape& tape, int64_t plan, c10::ArrayRef<Place> places) {
  if (tape.ops == 0) return kNoCut;
  if (tape.armed) return kOptimizerStep;
  const auto past = [&](int64_t ops_share, int64_t bytes_share) {
    return tape.ops >= max_pending_ops / ops_share || tape.dead_bytes >= kMaxDeadBytes / bytes_share;
  };
  if (past(1, 1)) return kBound;
  // A backward pass repeats calls of its forward pass without being a new iteration.
  if (torch::autograd::get_current_graph_task_id() >= 0)
    return starts_recomputing(tape) && tape.made_bytes >= kCheckpointBytes ? kCheckpoint : kNoCut;
  tape.differentiates = false;

  // An iteration starts where a buffer first meets the same plan again. Masks and the like do so
  // in every layer, so a buffer that is no weight counts only once most reads are repeats.
  for (const Place& place : places) {
    const Cell* cell = place.cell;
    if (!cell || cell->tape != tape.id || cell->written >= 0 || cell->first_reader != plan) continue;
    ++tape.repeats;
    if (tape.first_repeated < 0) tape.first_repeated = cell->slot;
    if (tape.first_repeated_weight < 0 && place.tensor->requires_grad())
      tape.first_repeated_weight = cell->slot;
    const bool comes_round = tape.first_repeated_weight >= 0
                                 ? cell->slot == tape.first_repeated_weight
                                 : cell->slot == tape.first_repeated &&
                                       tape.repeats >= int64_t(tape.inputs.size());
    if (comes_round && past(64, 8)) return kLoop;
  }
  return plan == tape.first_plan && past(8, 4) ? kLoop : kNoCut;
}

// Whether Python wants to hear, now, that the tape is long enough to be recognized.
inline bool has_begun(Tape& tape) {
  return tape.ops >= kBeginningOps && std::exchange(tape.reports_beginning, false);
}

inline void note_call(Tape& tape, int64_t plan, c10::ArrayRef<Place> places) {
  if (tape.ops++ == 0) tape.first_plan = plan;
  for (const Place& place : places)
    if (place.cell && place.cell->first_reader < 0) place.cell->first_reader = plan;
}

}  // namespace xla_lite
