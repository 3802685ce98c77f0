// Captures the kernels of an XLA program as CUDA graphs. compiler/replays.py drives this.
//
// Note [Capturing a program]
// The program ends with a custom call on all its results. XLA initializes each of its steps before
// it runs the first, so that call's initialization starts the capture, and its run ends it. XLA may
// still copy results to their buffers afterwards; we know both addresses, and make those copies
// ourselves. A graph would freeze the seeds and sizes of our own custom calls, so each of those
// ends one graph, is noted, and starts the next. Nothing runs, and the inputs are placeholders in
// one block.
#pragma once

#include "cuda/graph.h"
#include "eager/custom_call.h"
#include "exec/program.h"

namespace xla_lite::cuda {

class GraphCapture {
 public:
  explicit GraphCapture(int64_t placeholder_bytes);
  ~GraphCapture();
  GraphCapture(const GraphCapture&) = delete;
  GraphCapture& operator=(const GraphCapture&) = delete;

  const void* placeholders() const { return placeholders_.data(); }

  // For each custom call while XLA runs the program. An error is kept for `end_run`, as XLA could
  // not clean up after one on a stream that is being captured.
  void on_custom_call(const std::string& op, c10::IntArrayRef words, c10::ArrayRef<void*> buffers,
                      Handle stream) noexcept;

  // With where the program's buffers have been, but for the scratch. The first run is kept, and the
  // latest. Gives the other allocations that it has used: the scratch, and constants.
  std::vector<Extent> end_run(std::vector<Extent> buffers);

  struct Output {
    int64_t buffer;
    int64_t nbytes;
  };

  // Null if the scratch may not have moved between the runs, and another is worth trying.
  std::unique_ptr<Kernels> link(c10::ArrayRef<Output> outputs, int64_t scratch_bytes,
                                bool may_try_again);

  // A graph, and then perhaps a custom call.
  struct Piece {
    std::unique_ptr<Graph> graph;
    std::string op;
    Words words;
    Words addresses;
    std::vector<Pointer> operands;
    std::unique_ptr<CustomCall> call;
  };

 private:
  struct Run {
    std::vector<Piece> pieces;        // The last one's addresses are those of the results.
    std::vector<Extent> allocations;  // All that its pieces point to.
    std::vector<Extent> buffers;
  };

  void begin_graph(Handle stream);
  std::unique_ptr<Graph> end_graph();
  void find_allocations();
  bool find_scratch(int64_t scratch_bytes, bool may_try_again);

  c10::Storage placeholders_;
  Handle stream_ = nullptr;  // While it is being captured.
  bool has_ended_ = false;
  std::string error_;
  Run current_;
  std::optional<Run> first_;
  std::optional<Run> second_;
};

}  // namespace xla_lite::cuda
