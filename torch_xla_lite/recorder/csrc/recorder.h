// The kernel of every op: looks the call's plan up, appends to the tape, runs the call if the first
// tier has the tape, and makes the results.
#pragma once

#include <ATen/native/Resize.h>

#include "cuts.h"
#include "first_tier.h"
#include "shadows.h"

namespace xla_lite {

inline c10::IValue make_result(const Plan::Result*& next, const Call& call,
                               c10::ArrayRef<c10::Storage> storages) {
  const Plan::Result& result = *next++;
  switch (result.kind) {
    case Returned::kNewStorage:
      return make_tensor(storages[result.value], result.layout, result.offset);
    case Returned::kArgument:
      return *call.tensors[result.value];
    case Returned::kArgumentView: {
      const at::Tensor& base = *call.tensors[result.value];
      return make_tensor(base.storage(), result.layout, base.storage_offset() + result.offset);
    }
    case Returned::kList: {
      c10::List<at::Tensor> list;
      for (int64_t i = 0; i < result.value; ++i)
        list.push_back(make_result(next, call, storages).toTensor());
      return list;
    }
    case Returned::kNumber:
      return result.value;
    default:
      return at::Tensor();
  }
}

inline void resize_outputs(const Plan& plan, const Call& call) {
  for (size_t i = 0; i < plan.targets.size(); ++i) {
    const at::Tensor& out = *call.tensors[plan.targets[i]];
    at::native::resize_output(out, plan.layouts[i]->sizes);
    out.unsafeGetTensorImpl()->set_sizes_and_strides(plan.layouts[i]->sizes, plan.layouts[i]->strides);
  }
}

// A capture counts its own draws; the call that it becomes then takes as many from the generator.
inline Generator::Position draw(const Call& call, int64_t draws) {
  if (capturing()) {
    TORCH_CHECK(!call.generator, "A function captured for xla_lite cannot use its own Generator.");
    return {};
  }
  const at::Generator source = call.generator ? call.generator->toGenerator() : default_generator();
  auto* generator = at::check_generator<Generator>(source);
  std::lock_guard guard(generator->mutex_);
  return generator->advance(draws);
}

// The caller holds the lock. Nothing here throws once the tape has changed.
inline void append(Tape& tape, const Plan& plan, const Call& call, c10::ArrayRef<Place> places,
                   c10::ArrayRef<c10::DataPtr> fresh, Generator::Position random) {
  c10::SmallVector<int64_t, 8> reads;
  for (const Place& place : places) reads.push_back(read(tape, place));
  note_call(tape, plan, places);
  tape.words.push_back(plan.id);
  tape.words.insert(tape.words.end(), reads.begin(), reads.end());
  tape.integers.insert(tape.integers.end(), call.integers.begin(), call.integers.end());
  tape.floats.insert(tape.floats.end(), call.floats.begin(), call.floats.end());
  if (plan.draws) tape.integers.insert(tape.integers.end(), {int64_t(random.seed), int64_t(random.offset)});
  for (int64_t target : plan.targets) {
    const Place& place = places[target];
    if (!place.cell) continue;
    const bool retypes = place.cell->held->dtype != place.tensor->dtype() && place.covers_cell();
    if (retypes) place.cell->held = std::make_shared<Layout>(Layout::of(*place.tensor));
    tape.words.push_back(retypes);
    write(tape, *place.cell);
  }
  for (size_t i = 0; i < fresh.size(); ++i) {
    if (auto* cell = static_cast<Cell*>(fresh[i].get_context())) {
      cell->held = plan.layouts[i];
      tape.made_bytes += cell->nbytes;
      write(tape, *cell);
    }
  }
}

inline void raise_due_errors() {
  if (std::exchange(state.errors_are_due, false)) ask_python("deliver");
}

// One call on its way to the tape. A step that has changed the tape or the arguments returns false,
// and the call starts over.
class Recording {
 public:
  struct Progress {
    std::optional<Generator::Position> random;
    bool has_considered_cut = false, asks_planner = false;
  };

  Recording(const std::shared_ptr<const Op>& op, c10::ArrayRef<c10::IValue> arguments, Progress& progress)
      : op_(op), arguments_(arguments), call_(*op, arguments), progress_(progress), tape_(current_tape()) {}

  std::shared_ptr<const Plan> plan;  // Null while it is to be learnt.

  bool find_plan() {
    std::unique_lock guard(state.lock);
    plan = caches.find(id_ = caches.id_of(call_.key));
    is_checked_ = plan && plan->has_checked(call_.ranges);
    guard.unlock();
    const bool may_run = !capturing() && !goes_to_xla(tape_);
    if (!plan && may_run && !progress_.asks_planner) {
      route_ = find_route(signature_.emplace(op_, call_.key));
      if (route_->action == Action::kRedirect) {
        const auto redirect = std::make_shared<Plan>(*signature_, id_);
        redirect->read(route_->answer);
        plan = redirect;
      }
    }
    if (!plan && (!route_ || route_->action != Action::kLearn)) ask();
    if (plan && plan->action == Action::kResizeFirst) return resize_outputs(*plan, call_), false;
    return true;
  }

  bool prepare() {
    std::unique_lock guard(state.lock);
    for (const at::Tensor* tensor : call_.tensors) places_.emplace_back(*tensor->unsafeGetTensorImpl());
    if (capturing()) return true;
    if (!plan && has_empty_out()) return guard.unlock(), learn_size_of_out();
    if (has_begun(tape_)) return guard.unlock(), ask_python("speculate"), false;
    if (!std::exchange(progress_.has_considered_cut, true))
      if (const int64_t reason = cut_before(tape_, id_, places_)) return guard.unlock(), cut(reason), false;
    if (tape_.ops == 0 && !call_.key[KeyField::kDeterministic])
      for (int64_t start : {id_, plan ? plan->structure : route_->id})
        if (first_tier.stored.erase(start)) return guard.unlock(), ask_python("load_tapes", {start}), false;
    const bool waits = goes_to_xla(tape_) || (follow_buckets() | is_expected(tape_, id_));
    guard.unlock();
    if (plan && plan->action == Action::kRecordForXla && !waits) return switch_to_xla();
    return waits || (runs_ = take_operands());
  }

  bool run() {
    if (!is_checked_ && !(runs_ && (!plan || has_kernel(plan->signature, plan->targets)))) ask();
    if (plan && plan->action == Action::kResizeFirst) return false;
    if (plan && plan->action == Action::kRedirect) return false;
    const int64_t draws = plan ? plan->draws : route_->draws;
    if (draws && !progress_.random) progress_.random = draw(call_, draws);
    operands_.random = progress_.random.value_or(Generator::Position());
    if (capturing() || !(runs_ || plan->signature.is_integral || may_fail(*plan))) return true;
    gather_operands();
    if (runs_ && !run_on_kernels()) return false;
    if (!runs_ && !passes_on_host(*plan, operands_, &shadows_)) check_shadows(*plan, call_, arguments_, operands_), tape_.is_unchecked = true;
    if (!plan->body) shadows_ = run_on_shadows(*plan, operands_, places_);
    return true;
  }

  void finish(Stack* stack) {
    if (runs_) catch_up();  // Python may have cut the tape meanwhile.
    c10::SmallVector<c10::DataPtr, 3> fresh;
    {
      std::lock_guard guard(state.lock);
      for (const auto& layout : plan->layouts) fresh.push_back(new_cell(layout->dense_bytes()));
      append(tape_, *plan, call_, places_, fresh, operands_.random);
      if (!is_checked_) plan->checked_ranges.emplace_back(call_.ranges.begin(), call_.ranges.end());
      if (!runs_) tape_.plans.push_back(plan);
      if (runs_ || shadows_) keep_values(fresh);
    }
    // PyTorch leaves this to the kernels of foreach ops. Autograd would miss the write without it.
    if (op_->mutates && op_->handle.schema().name().starts_with("aten::_foreach_"))
      for (int64_t target : plan->targets) call_.tensors[target]->unsafeGetTensorImpl()->bump_version();

    Storages storages;
    for (size_t i = 0; i < fresh.size(); ++i)
      storages.emplace_back(c10::Storage::use_byte_size_t(), plan->layouts[i]->dense_bytes(),
                            std::move(fresh[i]), c10::GetAllocator(kDeviceType), /*resizable=*/true);
    c10::SmallVector<c10::IValue, 3> results;
    for (const auto *next = plan->results.data(), *end = next + plan->results.size(); next != end;)
      results.push_back(make_result(next, call_, storages));
    torch::jit::drop(*stack, arguments_.size());
    for (auto& result : results) stack->push_back(std::move(result));
  }

 private:
  void ask() { plan = ask_planner(op_, call_, id_, plan), is_checked_ = true; }

  const Signature& signature() const { return plan ? plan->signature : *signature_; }

  // Whether the call continues the tape of a bucket that is to run it. Under the lock. The others are
  // followed too, so that the first tier's time counts for their trials.
  bool follow_buckets() {
    if (tape_.ops == 0) {
      tape_.bindings.clear();
      for (const auto& [_, bucket] : first_tier.buckets)
        if (bucket->calls[0].key.words[KeyField::kOp] == op_->id) tape_.bindings.push_back(std::make_shared<Binding>(bucket));
    }
    bool waits = false;
    for (const auto& binding : tape_.bindings) {
      const Bucket::Call* const call = binding->admit(tape_.ops, call_.key);
      if (!call) continue;
      if (!tape_.has_run && binding->bucket->expected.trial.is_open()) {
        if (plan ? !binding->matches(call->answer, plan->answer()) : !plan_from(*call, *binding)) continue;
        waits = true;
      }
      binding->admitted = id_;
    }
    return waits;
  }

  bool plan_from(const Bucket::Call& call, const Binding& binding) {
    const std::optional<Words> answer = binding.filled(call.answer);
    if (!answer) return false;
    const auto made = std::make_shared<Plan>(std::move(*signature_), id_);
    made->read(*answer);
    made->checked_ranges = call.checked_ranges;
    caches.add(made);
    is_checked_ = made->has_checked(call_.ranges);
    return plan = made, true;
  }

  bool has_empty_out() const {
    for (size_t i = 0; op_->has_out && i < places_.size(); ++i)
      if (signature().is_out[i] && !places_[i].cell) return true;
    return false;
  }

  // The call is about to become another, so this leaves the tape alone unless it has inputs.
  bool learn_size_of_out() {
    const bool has_inputs = std::any_of(places_.begin(), places_.end(), [](const Place& x) { return x.cell; });
    if (has_inputs && !take_operands()) return false;
    runs_ = true;
    gather_operands();
    const PlainKernels plain(hardware);
    return learn_plan(), false;
  }

  bool switch_to_xla() {
    if (tape_.has_run) count_tape(CutReason::kChangeOfRunner);
    return tape_.needs_xla = true, false;
  }

  // Brings the tape and the operands' values to PyTorch's kernels.
  bool take_operands() {
    if (!catch_up()) return false;
    std::vector<Held> missing;
    for (size_t i = 0; i < places_.size(); ++i) {
      const Cell* cell = places_[i].cell;
      if (cell && cell->value && !cell->value->memory && !is_overwritten(signature(), places_[i], i))
        missing.push_back({cell->value, cell->held});
    }
    if (missing.empty() && !state.errors_are_due) return true;
    if (!take_from_xla(std::move(missing))) switch_to_xla();
    return raise_due_errors(), false;
  }

  // A storage that has no memory yet gets it here, and keeps it if the call succeeds.
  void gather_operands() {
    operands_.integers = call_.integers, operands_.floats = call_.floats;
    for (size_t i = 0; i < places_.size(); ++i) {
      Cell* const cell = places_[i].cell;
      Source& source = operands_.tensors.emplace_back();
      if (!cell) continue;
      source = {cell->value ? cell->value->memory : c10::Storage(), cell->shadow, places_[i].offset, &cell->extremes};
      if (source.memory || !runs_) continue;
      for (size_t j = 0; j < i; ++j)
        if (places_[j].cell == cell) source.memory = operands_.tensors[j].memory;
      if (source.memory) continue;
      const PlainKernels plain(hardware);
      source.memory = is_overwritten(signature(), places_[i], i) ? allocate(hardware, cell->nbytes) : zeros(hardware, cell->nbytes);
    }
  }

  bool learn_plan() {
    const auto learnt = learn(std::move(*signature_), id_, *route_, operands_, hardware, outcome_);
    progress_.asks_planner = !learnt;
    std::lock_guard guard(state.lock);
    if (learnt) caches.add(learnt);
    return (plan = learnt) && plan->action == Action::kRecord;
  }

  bool run_on_kernels() {
    const PlainKernels plain(hardware);
    const Stopwatch stopwatch(tape_.seconds);
    kernels_in_flight = true;
    try {
      if (!plan) return learn_plan();
      return outcome_ = xla_lite::run(*plan, operands_, hardware), true;
    } catch (const c10::Error& error) {  // The CPU's allocator has no type for it.
      TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos, OUT_OF_MEMORY " ", error.msg());
      throw;
    }
  }

  void keep_values(c10::ArrayRef<c10::DataPtr> fresh) {
    for (size_t i = 0; runs_ && i < places_.size(); ++i)
      if (Cell* cell = places_[i].cell; cell && is_pending(tape_, *cell) && !(cell->value && cell->value->memory))
        cell->value = std::make_shared<Value>(operands_.tensors[i].memory);
    for (int64_t target : plan->targets)
      if (shadows_ && places_[target].cell) places_[target].cell->shadow = operands_.tensors[target].shadow;
    for (size_t i = 0; i < fresh.size(); ++i) {
      if (auto* cell = static_cast<Cell*>(fresh[i].get_context())) {
        if (runs_) cell->value = std::make_shared<Value>(std::move(outcome_.memory[i]));
        cell->shadow = std::move(shadows_ ? (*shadows_)[i] : outcome_.shadows[i]);
      }
    }
  }

  const std::shared_ptr<const Op>& op_;
  const c10::ArrayRef<c10::IValue> arguments_;
  const Call call_;
  Progress& progress_;
  Tape& tape_;
  int64_t id_;
  bool is_checked_, runs_ = false;
  std::optional<Signature> signature_;
  std::shared_ptr<const Route> route_;
  c10::SmallVector<Place, 6> places_;
  Operands operands_;
  Outcome outcome_;
  std::optional<Storages> shadows_;
};

inline void record(const c10::OperatorHandle& handle, Stack* stack) {
  Turn turn;
  const auto op = find_op(handle);
  for (Recording::Progress progress;;) {
    Recording call(op, torch::jit::last(*stack, op->arguments.size()), progress);
    if (!call.find_plan()) continue;
    if (call.plan && call.plan->action == Action::kRedirect) return turn.end(), call_python(*call.plan->procedure, stack);
    if (call.prepare() && call.run()) return call.finish(stack);
  }
}

}  // namespace xla_lite
