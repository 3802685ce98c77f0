// Runs the entries of a tape on PyTorch's kernels, and frees each value after its last use.
#pragma once

#include "handover.h"
#include "shadows.h"

namespace xla_lite {

inline bool passes_on_host(const Plan& plan, const Operands& operands, std::optional<Storages>* shadows = nullptr);

class Replay {
 public:
  struct Slot {
    std::shared_ptr<Value> value;
    SharedLayout layout;
    size_t last_use = 0;
  };

  // How much of each list the entries before one have taken.
  struct Position {
    size_t words = 0, offsets = 0, integers = 0, floats = 0, inputs = 0, slots = 0;
  };

  // The caller then gives `inputs` their values.
  explicit Replay(const Tape& tape) : tape_(tape) {
    size_t calls = 0;
    for (Position at; at.words < tape.words.size();) {
      Step& step = steps_.emplace_back(at);
      Reader reader(tape.words);
      reader.words(at.words);
      const int64_t entry = reader.word();
      const auto use = [&](int64_t slot) { slots[slot].last_use = steps_.size() - 1; };
      const auto make = [&](SharedLayout layout) { slots.push_back({nullptr, std::move(layout), steps_.size() - 1}); };
      if (entry < 0) {
        if (entry == Entry::kResize) use(reader.word());
        if (entry == Entry::kInput) inputs.push_back(slots.size()), ++at.inputs;
        make(std::make_shared<Layout>(Layout::read(reader)));
      } else {
        step.plan = tape.plans[calls++];
        const Signature& signature = step.plan->signature;
        const auto operands = reader.words(signature.tensors.size());
        for (int64_t word : operands)
          if (word != Operand::kNoSlot) use(word / 2);
        for (int64_t target : step.plan->targets) {
          if (operands[target] == Operand::kNoSlot) continue;
          const bool retypes = reader.word();
          make(retypes ? std::make_shared<Layout>(signature.tensors[target].dense()) : slots[operands[target] / 2].layout);
        }
        for (const SharedLayout& layout : step.plan->layouts)
          if (layout->dense_bytes()) make(layout);
        at.offsets += operands.size(), at.floats += signature.floats;
        at.integers += signature.integers + (step.plan->draws ? 2 : 0);
      }
      at.words = reader.position(tape.words), at.slots = slots.size();
    }
  }

  std::vector<Slot> slots;
  Words inputs;  // Their slots.

  void keep(int64_t slot) { slots[slot].last_use = SIZE_MAX; }

  // Where the entry starts that has failed.
  const Position& position() const { return steps_[next_].at; }
  int64_t calls_run() const { return std::count_if(steps_.begin(), steps_.begin() + next_, [](const Step& x) { return bool(x.plan); }); }

  // A captured graph has recorded no random state of its own, and gets its caller's.
  void run_all(std::optional<Generator::Position> random = {}) {
    const PlainKernels plain(hardware);
    kernels_in_flight = true;
    for (; next_ < steps_.size(); ++next_) {
      const auto& [at, plan] = steps_[next_];
      const int64_t* words = &tape_.words[at.words];
      if (plan) {
        run_call(*plan, at, c10::IntArrayRef(words + 1, plan->signature.tensors.size()), random);
      } else if (words[0] == Entry::kBlank) {
        fill(at.slots, zeros(hardware, slots[at.slots].layout->dense_bytes()));
      } else if (words[0] == Entry::kResize) {
        const Slot& source = slots[words[1]];
        fill(at.slots, resized(source.value->memory, source.layout->dense_bytes(), slots[at.slots].layout->dense_bytes()));
        release(words[1]);
      }
    }
  }

  // Follows the shadows of the inputs, which `known` has by slot, to the calls that check them.
  bool passes_on_host(std::vector<Source>& known) const {
    for (const auto& [at, plan] : steps_) {
      if (!plan) {
        const Layout& layout = *slots[at.slots].layout;
        if (tape_.words[at.words] == Entry::kBlank && can_be_shadowed(layout.dtype, layout.dense_bytes()))
          known[at.slots].shadow = zeros(c10::kCPU, layout.dense_bytes());
        continue;
      }
      const bool computes = has_integral_results(*plan);
      if (!computes && !may_fail(*plan)) continue;
      Operands operands = scalars_of(*plan, at);
      bool knows_all = true;
      for (size_t i = 0; i < plan->signature.tensors.size(); ++i) {
        const int64_t word = tape_.words[at.words + 1 + i];
        operands.tensors.push_back(word == Operand::kNoSlot ? Source() : known[word / 2]);
        operands.tensors.back().offset = tape_.offsets[at.offsets + i];
        knows_all &= bool(operands.tensors.back().shadow);
      }
      // PyTorch's decompositions vouch for such indices. They are checked, but no step waits for that.
      const bool is_vouched = plan->signature.op->precondition == Precondition::kVouched;
      if (!is_vouched && !xla_lite::passes_on_host(*plan, operands)) return false;
      if (!computes || !knows_all) continue;
      size_t slot = at.slots;
      if (plan->targets.size() > 1) continue;
      for (int64_t target : plan->targets) {
        c10::Storage& written = operands.tensors[target].shadow;  // What it held may be an operand's.
        known[slot++].shadow = written = resized(written, written.nbytes(), written.nbytes());
      }
      for (c10::Storage& shadow : compute_shadows(*plan, operands))
        if (shadow && shadow.nbytes()) known[slot++].shadow = std::move(shadow);
    }
    return true;
  }

 private:
  struct Step {
    Position at;
    std::shared_ptr<const Plan> plan;
  };

  Operands scalars_of(const Plan& plan, const Position& at) const {
    return {{}, c10::IntArrayRef(tape_.integers).slice(at.integers, plan.signature.integers),
            c10::IntArrayRef(tape_.floats).slice(at.floats, plan.signature.floats)};
  }

  void run_call(const Plan& plan, const Position& at, c10::IntArrayRef words, std::optional<Generator::Position>& random) {
    const Signature& signature = plan.signature;
    Operands operands = scalars_of(plan, at);
    if (plan.draws) {
      const int64_t* recorded = &tape_.integers[at.integers + signature.integers];
      operands.random = random.value_or(Generator::Position{uint64_t(recorded[0]), uint64_t(recorded[1])});
      if (random) random->offset += plan.draws;
    }
    for (size_t i = 0; i < words.size(); ++i)
      operands.tensors.push_back({words[i] == Operand::kNoSlot ? c10::Storage() : slots[words[i] / 2].value->memory, {}, tape_.offsets[at.offsets + i]});
    const RecordedSettings settings(signature.key);
    Outcome outcome = run(plan, operands, hardware);
    size_t slot = at.slots;
    for (int64_t target : plan.targets)
      if (words[target] != Operand::kNoSlot) slots[slot++].value = slots[words[target] / 2].value;
    for (size_t i = 0; i < plan.layouts.size(); ++i)
      if (plan.layouts[i]->dense_bytes()) fill(slot++, std::move(outcome.memory[i]));
    for (int64_t word : words)
      if (word != Operand::kNoSlot) release(word / 2);
    while (slot > at.slots) release(--slot);
  }

  void fill(size_t slot, c10::Storage memory) { slots[slot].value = std::make_shared<Value>(std::move(memory)); }

  void release(size_t slot) {
    if (slots[slot].last_use == next_) slots[slot].value = nullptr;
  }

  const Tape& tape_;
  std::vector<Step> steps_;
  size_t next_ = 0;
};

// Whether the host can tell that none of the call's checks will fail. For a captured graph it has then
// worked out the `shadows` of some results, such as the indices that its backward graph checks again.
inline bool passes_on_host(const Plan& plan, const Operands& operands, std::optional<Storages>* shadows) {
  if (!keeps_shadows || !may_fail(plan)) return true;
  const PlainKernels plain(c10::kCPU);
  if (!plan.body)
    return plan.signature.op->precondition && AtenCall(plan.signature, operands, c10::kCPU, /*on_shadows=*/true).is_safe(/*may_wait=*/false);
  const Replay replay(plan.body->tape);
  std::vector<Source> known(replay.slots.size());
  for (size_t i = 0; i < replay.inputs.size(); ++i) {
    const auto& [origin, words] = plan.body->origins[i];
    const Layout& layout = *replay.slots[replay.inputs[i]].layout;
    if (origin != Origin::kTensor) continue;
    const Source& given = operands.tensors[words[0]];
    const Layout& viewed = plan.signature.tensors[words[0]];
    if (viewed.strides == layout.strides && given.offset == 0) {
      known[replay.inputs[i]] = given;
    } else if (given.shadow) {
      const c10::Storage copy = known[replay.inputs[i]].shadow = allocate(c10::kCPU, layout.dense_bytes());
      make_tensor(copy, layout, 0).copy_(make_tensor(given.shadow, viewed, given.offset));
    }
  }
  if (!replay.passes_on_host(known)) return false;
  if (!shadows) return true;
  for (int64_t input : replay.inputs) known[input] = {};  // Their shadows belong to the operands.
  Storages& results = shadows->emplace();
  for (int64_t word : plan.body->results) results.push_back(word == Operand::kNoSlot ? c10::Storage() : known[word / 2].shadow);
  return true;
}

inline Outcome run_captured(const Plan& plan, const Operands& operands) {
  const Captured& body = *plan.body;
  const AtenCall call(plan.signature, operands, hardware);
  Replay replay(body.tape);
  for (size_t i = 0; i < replay.inputs.size(); ++i) {
    auto& [value, layout, _] = replay.slots[replay.inputs[i]];
    const auto& [origin, words] = body.origins[i];
    const at::Tensor* given = origin == Origin::kTensor ? &call.tensors[words[0]] : nullptr;
    if (given && layout->describes(*given) && given->storage_offset() == 0) {
      value = std::make_shared<Value>(given->storage());
      continue;
    }
    value = std::make_shared<Value>(allocate(hardware, layout->dense_bytes()));
    const at::Tensor input = make_tensor(value->memory, *layout, 0);
    if (given) input.copy_(*given);
    if (origin == Origin::kInteger) input.fill_(operands.integers[words[0]]);
    if (origin == Origin::kFloat) input.fill_(std::bit_cast<double>(operands.floats[words[0]]));
    if (origin != Origin::kConstant) continue;
    const c10::Storage constant(c10::Storage::use_byte_size_t(), layout->dense_bytes(), c10::DataPtr(const_cast<int64_t*>(words.data()), c10::kCPU));
    input.copy_(make_tensor(constant, Layout::contiguous(layout->dtype, layout->sizes), 0));
  }
  for (int64_t word : body.results)
    if (word != Operand::kNoSlot) replay.keep(word / 2);
  replay.run_all(operands.random);
  Outcome outcome{{}, Storages(body.results.size())};
  for (int64_t word : body.results)
    outcome.memory.push_back(word == Operand::kNoSlot ? c10::Storage() : replay.slots[word / 2].value->memory);
  return outcome;
}

}  // namespace xla_lite
