#include "cuda/capture.h"

#include <algorithm>

#include "runtime.h"

namespace xla_lite::cuda {
namespace {

constexpr int64_t kLeastDeviceAddress = int64_t{1} << 32;
constexpr int64_t kMaxRounding = 32 << 20;  // Of an allocation's size.

std::optional<Extent> allocation_at(int64_t address) {
  Extent extent;
  if (CUDA_TRY(cuMemGetAddressRange_v2, &extent.start, &extent.nbytes, address) != 0) {
    return std::nullopt;
  }
  return extent;
}

class CapturedKernels final : public Kernels {
 public:
  CapturedKernels(std::vector<GraphCapture::Piece> pieces, Extent scratch, int64_t alignment)
      : pieces_(std::move(pieces)), scratch_(scratch), alignment_(alignment) {}

  int64_t scratch_bytes() const override {
    return scratch_.nbytes > 0 ? scratch_.nbytes + alignment_ : 0;
  }

  // A library's op is called through Python.
  bool calls_python() const override {
    return std::ranges::any_of(pieces_, [](const GraphCapture::Piece& piece) {
      return !piece.op.empty() && !piece.op.starts_with("aten::") && piece.op != "xla_lite::post";
    });
  }

  void run(c10::ArrayRef<char*> given) override {
    std::vector<char*> addresses = given.vec();
    char*& scratch = addresses.back();
    scratch += (scratch_.start - reinterpret_cast<int64_t>(scratch)) & (alignment_ - 1);
    const Context context(runtime.settings.hardware.index());
    for (const GraphCapture::Piece& piece : pieces_) {
      if (!piece.graph->is_empty()) piece.graph->launch(addresses, context);
      if (!piece.call) continue;
      c10::SmallVector<void*, 16> buffers;
      for (const Pointer& operand : piece.operands) {
        buffers.push_back(operand.resolve(addresses));
      }
      piece.call->run(buffers, kDefaultStream);
    }
  }

 private:
  std::vector<GraphCapture::Piece> pieces_;
  Extent scratch_;  // In the first capture.
  int64_t alignment_;
};

}  // namespace

GraphCapture::GraphCapture(int64_t placeholder_bytes) {
  require_function("cuFuncGetParamInfo");
  const PlainKernels plain(runtime.settings.hardware);
  placeholders_ = allocate(runtime.settings.hardware, placeholder_bytes);
  wait_for_kernels();  // They may still use that block, and XLA's last copies will write it.
}

GraphCapture::~GraphCapture() {
  Handle graph = nullptr;
  if (stream_ && CUDA_TRY(cuStreamEndCapture, stream_, &graph) == 0)
    CUDA_TRY(cuGraphDestroy, graph);
}

void GraphCapture::on_custom_call(const std::string& op, c10::IntArrayRef words,
                                  c10::ArrayRef<void*> buffers, Handle stream) noexcept {
  try {
    const Context context(runtime.settings.hardware.index());
    if (op == "xla_lite::begin") {
      begin_graph(stream);
      return;
    }
    TORCH_CHECK(stream_ && stream_ == stream && !has_ended_,
                "a custom call is outside the capture");
    Piece& piece = current_.pieces.emplace_back();
    piece.graph = end_graph();
    for (const void* buffer : buffers) {
      piece.addresses.push_back(reinterpret_cast<int64_t>(buffer));
    }
    has_ended_ = op == "xla_lite::end";
    if (has_ended_) {
      find_allocations();
      return;
    }
    piece.op = op;
    piece.words = words.vec();
    begin_graph(stream);
  } catch (const c10::Error& error) {
    if (error_.empty()) error_ = error.what_without_backtrace();
  }
}

void GraphCapture::begin_graph(Handle stream) {
  constexpr int kRelaxed = 2;  // Other threads may go on using CUDA.
  CUDA_CALL(cuStreamBeginCapture_v2, stream, kRelaxed);
  stream_ = stream;
}

std::unique_ptr<Graph> GraphCapture::end_graph() {
  Handle graph = nullptr;
  CUDA_CALL(cuStreamEndCapture, std::exchange(stream_, nullptr), &graph);
  return std::make_unique<Graph>(graph);
}

// XLA frees the scratch as the run ends, so the driver has to be asked now.
void GraphCapture::find_allocations() {
  Words words;
  for (const Piece& piece : current_.pieces) {
    piece.graph->read_nodes();
    const Words arguments = piece.graph->argument_words();
    words.insert(words.end(), arguments.begin(), arguments.end());
    words.insert(words.end(), piece.addresses.begin(), piece.addresses.end());
  }
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  std::vector<Extent>& found = current_.allocations;
  for (const int64_t word : words) {
    if (word < kLeastDeviceAddress || (!found.empty() && found.back().contains(word))) continue;
    if (const std::optional<Extent> allocation = allocation_at(word)) found.push_back(*allocation);
  }
}

std::vector<Extent> GraphCapture::end_run(std::vector<Extent> buffers) {
  TORCH_CHECK(error_.empty(), error_);
  TORCH_CHECK(std::exchange(has_ended_, false), "XLA has run it on another thread");
  std::erase_if(current_.allocations, [&](const Extent& allocation) {
    return std::ranges::any_of(buffers,
                               [&](const Extent& x) { return allocation.contains(x.start); });
  });
  current_.buffers = std::move(buffers);
  std::optional<Run>& kept = first_ ? second_ : first_;
  kept = std::exchange(current_, {});
  return kept->allocations;
}

// The other allocations are the scratch, and constants, which stay where they are.
bool GraphCapture::find_scratch(int64_t scratch_bytes, bool may_try_again) {
  const auto has_its_size = [&](const Extent& x) {
    return scratch_bytes > 0 && scratch_bytes <= x.nbytes &&
           x.nbytes < scratch_bytes + kMaxRounding;
  };
  const auto only_in = [&](const Run& run, const Run& other) {
    std::vector<Extent> found;
    for (const Extent& allocation : run.allocations) {
      const bool is_shared = std::ranges::count(other.allocations, allocation) > 0;
      if (has_its_size(allocation) && !is_shared) found.push_back(allocation);
    }
    return found;
  };
  const std::vector<Extent> before = only_in(*first_, *second_);
  const std::vector<Extent> after = only_in(*second_, *first_);
  const bool has_moved = before.size() == 1 && after.size() == 1;
  if (!has_moved && may_try_again && std::ranges::any_of(first_->allocations, has_its_size)) {
    return false;
  }
  first_->buffers.push_back(has_moved ? before[0] : Extent());
  second_->buffers.push_back(has_moved ? after[0] : Extent());
  for (const Extent& allocation : first_->allocations) {
    const bool is_scratch = allocation == first_->buffers.back();
    const bool has_stayed = std::ranges::count(second_->allocations, allocation) > 0;
    TORCH_CHECK(is_scratch || (has_stayed && allocation_at(allocation.start) == allocation),
                "it uses ", allocation.nbytes, " bytes that belong to none of its buffers");
  }
  return true;
}

std::unique_ptr<Kernels> GraphCapture::link(c10::ArrayRef<Output> outputs, int64_t scratch_bytes,
                                            bool may_try_again) {
  const Context context(runtime.settings.hardware.index());
  if (!find_scratch(scratch_bytes, may_try_again)) return nullptr;
  const Relocator relocator(first_->buffers, second_->buffers);
  std::vector<Piece> pieces = std::move(first_->pieces);
  TORCH_CHECK(pieces.size() == second_->pieces.size(), "its calls differ between two captures");
  for (size_t i = 0; i < pieces.size(); ++i) {
    Piece& piece = pieces[i];
    const Piece& twin = second_->pieces[i];
    TORCH_CHECK(piece.op == twin.op && piece.words == twin.words,
                "its calls differ between two captures");
    piece.graph->find_relocations(*twin.graph, relocator);
    if (!piece.op.empty()) piece.call = std::make_unique<CustomCall>(piece.op, piece.words);
    for (size_t j = 0; j < piece.addresses.size(); ++j) {
      piece.operands.push_back(relocator.pointer(piece.addresses[j], twin.addresses[j]));
    }
  }

  std::vector<Move> moves;
  for (size_t i = 0; i < outputs.size(); ++i) {
    moves.push_back({pieces.back().operands.at(i), {outputs[i].buffer, 0}, outputs[i].nbytes});
  }
  const int64_t scratch_buffer = std::ssize(first_->buffers) - 1;
  Extent scratch = first_->buffers.back();
  const int64_t distance = second_->buffers.back().start - scratch.start;
  scratch.nbytes = std::min(scratch.nbytes, scratch_bytes);
  pieces.emplace_back().graph =
      Graph::of_moves(order_moves(std::move(moves), scratch_buffer, scratch.nbytes));
  return std::make_unique<CapturedKernels>(std::move(pieces), scratch, alignment_after(distance));
}

}  // namespace xla_lite::cuda
