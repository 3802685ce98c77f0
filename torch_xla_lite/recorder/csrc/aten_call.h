// Runs one recorded call on PyTorch's own kernels, from nothing but its key and its operands.
#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "plans.h"
#include "preconditions.h"
#include "stand_ins.h"

namespace xla_lite {

// Where a tensor operand's bytes are. An empty tensor has none.
struct Source {
  c10::Storage memory, shadow;
  int64_t offset = 0;
  Extremes* extremes = nullptr;
};

// What differs between two runs of a plan.
struct Operands {
  c10::SmallVector<Source, 6> tensors;
  c10::IntArrayRef integers, floats;
  Generator::Position random;
};

using Storages = c10::SmallVector<c10::Storage, 3>;

// Ops on PyTorch's own tensors run below autograd, autocast and modes, and on one stream.
class PlainKernels {
 public:
  explicit PlainKernels(c10::Device device) {
    if (device.is_cuda() && !xla_call.is_active) stream_.reset_stream(c10::Stream(c10::Stream::DEFAULT, device));
  }

 private:
  c10::impl::ForceDispatchKeyGuard keys_ = below_autograd();
  c10::OptionalStreamGuard stream_;
};

// A replayed call gets the settings that it was recorded under. They are global, so this is rare.
class RecordedSettings {
 public:
  explicit RecordedSettings(c10::IntArrayRef key) : usual_(settings_words()) { apply(key, usual_); }
  ~RecordedSettings() { apply(usual_, settings_words()); }

 private:
  static void apply(c10::IntArrayRef wanted, c10::IntArrayRef now) {
    auto& context = at::globalContext();
    const auto differs = [&](int64_t field) { return wanted[field] != now[field]; };
    const auto precision = [&](int64_t field) { return wanted[field] ? at::Float32Precision::TF32 : at::Float32Precision::IEEE; };
    if (differs(KeyField::kDefaultDtype))
      c10::set_default_dtype(c10::scalarTypeToTypeMeta(at::ScalarType(wanted[KeyField::kDefaultDtype])));
    if (differs(KeyField::kDeterministic))
      context.setDeterministicAlgorithms(wanted[KeyField::kDeterministic], context.deterministicAlgorithmsWarnOnly());
    if (differs(KeyField::kTf32Matmul)) context.setAllowTF32CuBLAS(wanted[KeyField::kTf32Matmul]);
    if (differs(KeyField::kTf32Convolution))
      context.setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV, precision(KeyField::kTf32Convolution));
  }

  c10::SmallVector<int64_t, 8> usual_;
};

inline c10::Storage allocate(c10::Device device, int64_t nbytes) {
  const c10::TensorOptions options = c10::TensorOptions(at::kByte).device(device);
  return at::_ops::empty_memory_format::call(c10::fromIntArrayRefUnchecked({nbytes}), at::kByte, {}, options.device(), {}, {}).storage();
}

inline at::Tensor bytes_of(const c10::Storage& storage, int64_t count) {
  return make_tensor(storage, Layout::flat(at::kByte, count), 0);
}

inline c10::Storage zeros(c10::Device device, int64_t nbytes) { return bytes_of(allocate(device, nbytes), nbytes).zero_().storage(); }

// The bytes that fit, and zeros behind them.
inline c10::Storage resized(const c10::Storage& source, int64_t from, int64_t to) {
  c10::Storage target = to > from ? zeros(source.device(), to) : allocate(source.device(), to);
  bytes_of(target, std::min(from, to)).copy_(bytes_of(source, std::min(from, to)));
  return target;
}

class AtenCall {
 public:
  AtenCall(const Signature& signature, const Operands& operands, c10::Device device, bool on_shadows = false)
      : signature_(signature), op_(*signature.op), operands_(operands), device_(device) {
    for (size_t i = 0; i < operands.tensors.size(); ++i) {
      const Source& source = operands.tensors[i];
      const Layout& layout = signature.tensors[i];
      const bool is_seed = op_.stand_in == StandIn::kAttentionBackward && layout.sizes.empty() && source.shadow;
      const c10::Storage& storage = on_shadows || is_seed ? source.shadow : source.memory;
      tensors.push_back(make_tensor(storage ? storage : allocate(device, 0), layout, source.offset));
    }
  }

  c10::SmallVector<at::Tensor, 6> tensors;

  // Whether its operands meet its precondition. If not `may_wait`, as far as the host knows.
  bool is_safe(bool may_wait = true) const {
    if (!op_.precondition || (may_wait && (device_.is_cpu() || op_.precondition == Precondition::kByKernel))) return true;
    const auto requirements = requirements_of(op_.precondition, stack());
    return requirements && std::all_of(requirements->begin(), requirements->end(), [&](const Requirement& x) {
      const size_t i = std::find_if(tensors.begin(), tensors.end(), [&](const auto& t) { return t.is_same(x.values); }) - tensors.begin();
      if (i == tensors.size()) return is_met(x, x.values, nullptr);  // A number.
      const Source& source = operands_.tensors[i];
      if (!source.shadow && was_met(x, source.extremes)) return true;
      if (!source.shadow && !may_wait) return false;
      return is_met(x, source.shadow ? make_tensor(source.shadow, signature_.tensors[i], source.offset) : x.values, source.extremes);
    });
  }

  // What the op returns.
  Stack invoke(c10::IntArrayRef targets) const {
    Stack arguments = stack();
    if (!op_.stand_in) {
      // Its search asks the allocator what only PyTorch's own can tell, and takes long for each shape.
      const bool searches = device_.is_cuda() && at::globalContext().benchmarkCuDNN();
      if (searches) at::globalContext().setBenchmarkCuDNN(false);
      const auto restore = c10::make_scope_exit([&] { if (searches) at::globalContext().setBenchmarkCuDNN(true); });
      return op_.handle.callBoxed(&arguments), arguments;
    }
    Stack results = run_stand_in(op_.stand_in, op_.handle, arguments, operands_.random);
    if (!op_.mutates || op_.stand_in == StandIn::kBatchNorm || op_.stand_in == StandIn::kRrelu) return results;
    const at::Tensor &target = tensors[targets[0]], &values = results[0].toTensor();
    if (op_.has_out && target.sizes() != values.sizes()) target.resize_(values.sizes());
    return {target.copy_(values)};
  }

  // The same on converted copies of the operands.
  template <class Convert>
  Stack invoke_on(c10::Device device, c10::IntArrayRef targets, Convert convert) const {
    AtenCall other = *this;
    other.device_ = device;
    for (at::Tensor& tensor : other.tensors) tensor = convert(tensor);
    Stack results = other.invoke(targets);
    for (int64_t target : targets) tensors[target].copy_(other.tensors[target]);
    return results;
  }

  Stack invoke_on_host(c10::IntArrayRef targets) const {
    return invoke_on(c10::kCPU, targets, [](const at::Tensor& x) {
      const Layout layout = Layout::of(*x.unsafeGetTensorImpl());
      const at::Tensor host = make_tensor(allocate(c10::kCPU, x.numel() ? span(*x.unsafeGetTensorImpl()) * x.itemsize() : 0), layout, 0);
      return unexpanded(host).copy_(unexpanded(x)), host;
    });
  }

 private:
  Stack stack() const {
    Reader reader(signature_.key);
    reader.words(KeyField::kCount);
    Cursor cursor;
    Stack arguments;
    arguments.reserve(op_.arguments.size());
    for (const c10::Argument& argument : op_.handle.schema().arguments()) arguments.push_back(read(reader, argument.type(), cursor));
    return arguments;
  }

  struct Cursor {
    size_t tensors = 0, integers = 0, floats = 0;
  };

  // The inverse of Call::add.
  c10::IValue read(Reader& reader, const c10::TypePtr& declared, Cursor& next) const {
    const auto* optional = declared->castRaw<c10::OptionalType>();
    const c10::TypePtr& type = optional ? optional->getElementType() : declared;
    const bool is_tensor = type->kind() == c10::TypeKind::TensorType;
    const auto real = [](int64_t word) { return std::bit_cast<double>(word); };
    const auto scalar_tensor = [](const c10::Scalar& number, at::ScalarType dtype) {
      return at::Tensor(at::detail::empty_cpu({}, dtype)).fill_(number);
    };
    const auto number = [&](const c10::Scalar& value) -> c10::IValue {
      if (!is_tensor) return value;
      const at::Tensor wrapped = scalar_tensor(value, value.type());
      return wrapped.unsafeGetTensorImpl()->set_wrapped_number(true), wrapped;
    };
    switch (reader.word()) {
      case Tag::kTensor: return Layout::skip(reader), tensors[next.tensors++];
      case Tag::kHostScalar: {
        const auto dtype = at::ScalarType(reader.word());
        if (dtype == at::kUInt64) return number(uint64_t(operands_.integers[next.integers++]));
        return c10::isFloatingType(dtype) ? scalar_tensor(real(operands_.floats[next.floats++]), dtype)
                                          : scalar_tensor(operands_.integers[next.integers++], dtype);
      }
      case Tag::kBool: return number(bool(reader.word()));
      case Tag::kInt: return number(reader.word());
      case Tag::kFloat: return number(real(reader.word()));
      case Tag::kComplex: {
        const auto parts = reader.words(2);
        return number(c10::complex<double>(real(parts[0]), real(parts[1])));
      }
      case Tag::kDynamicInt: return number(operands_.integers[next.integers++]);
      case Tag::kDynamicFloat: return number(real(operands_.floats[next.floats++]));
      case Tag::kList: {
        const c10::TypePtr& item = type->expectRef<c10::ListType>().getElementType();
        c10::impl::GenericList list(item);
        for (int64_t count = reader.word(); count > 0; --count) list.push_back(read(reader, item, next));
        return list;
      }
      case Tag::kString: {
        const auto bytes = reader.words(reader.word());
        return std::string(bytes.begin(), bytes.end());
      }
      case Tag::kDevice: return device_;
      default: return is_tensor && !optional ? at::Tensor() : c10::IValue();
    }
  }

  const Signature& signature_;
  const Op& op_;
  const Operands& operands_;
  c10::Device device_;
};

// A result's memory, as planned. Usually that is the kernel's own.
inline c10::Storage conformed(const at::Tensor& result, const Layout& layout, c10::Device device) {
  if (result.defined() && result.device() == device && layout.describes(result) && result.storage_offset() == 0 &&
      result.use_count() == 1 && result.storage().use_count() == 1 && result.storage().resizable() &&
      int64_t(result.storage().nbytes()) < 2 * layout.dense_bytes() + 512)
    return result.storage();
  const c10::Storage storage = allocate(device, layout.dense_bytes());
  if (result.defined() && layout.dense_bytes())
    make_tensor(storage, layout, 0).copy_(result.reshape(layout.sizes), /*non_blocking=*/device.is_cuda());
  return storage;
}

// The new storages of a call, and on a GPU the host's copy of those that a stand-in made there.
struct Outcome {
  Storages memory, shadows;
};

inline Outcome collect(const Plan& plan, const Stack& returned, c10::Device device) {
  Outcome outcome{Storages(plan.layouts.size()), Storages(plan.layouts.size())};
  const Plan::Result* next = plan.results.data();
  const auto take = [&](const c10::IValue& value) {
    const Plan::Result& result = *next++;
    if (result.kind != Returned::kNewStorage) return;
    const at::Tensor none, &tensor = value.isTensor() ? value.toTensor() : none;
    outcome.memory[result.value] = conformed(tensor, result.layout, device);
    if (plan.signature.op->stand_in == StandIn::kAttention && tensor.defined() && tensor.dim() == 0 && tensor.device() != device)
      outcome.shadows[result.value] = tensor.storage();
  };
  for (const c10::IValue& value : returned) {
    const bool is_list = next->kind == Returned::kList;
    if (is_list) TORCH_INTERNAL_ASSERT(int64_t(value.toListRef().size()) == next++->value);
    for (const c10::IValue& item : is_list ? value.toListRef() : c10::ArrayRef<c10::IValue>(value)) take(item);
  }
  return outcome;
}

inline bool has_kernel(const Signature& signature, c10::IntArrayRef targets) {
  const Op& op = *signature.op;
  if (op.stand_in == StandIn::kRandperm && targets.empty()) return false;
  return op.has_kernel && (!op.stand_in || stand_in_takes(op.stand_in, signature.tensors[targets.empty() ? 0 : targets[0]].dtype));
}

// Python runs what only XLA can, as a program of one call.
inline Outcome run_in_python(const Plan& plan, const Operands& operands, c10::Device device) {
  const AtenCall call(plan.signature, operands, device);
  Words integers = operands.integers.vec();
  if (plan.draws) integers.insert(integers.end(), {int64_t(operands.random.seed), int64_t(operands.random.offset)});
  Stack stack{plan.id, c10::ArrayRef<at::Tensor>(call.tensors), integers, operands.floats};
  static const auto run_call = python_op("run_call");
  call_python(run_call, &stack);
  Outcome outcome{{}, Storages(plan.layouts.size())};
  for (const c10::IValue& result : stack[0].toListRef())
    outcome.memory.push_back(conformed(result.toTensor(), *plan.layouts[outcome.memory.size()], device));
  return outcome;
}

inline Outcome run_captured(const Plan& plan, const Operands& operands);

// On a GPU, a call that CUDA's kernel refuses runs in float32, or else on the host.
inline Outcome run(const Plan& plan, const Operands& operands, c10::Device device) {
  if (plan.body) return run_captured(plan, operands);
  if (!has_kernel(plan.signature, plan.targets)) return run_in_python(plan, operands, device);
  const AtenCall call(plan.signature, operands, device);
  if (device.is_cpu()) return collect(plan, call.invoke(plan.targets), device);
  if (call.is_safe()) {
    for (; plan.refusals < 2; ++plan.refusals) {
      try {
        return collect(plan, plan.refusals ? call.invoke_on(device, plan.targets, widened) : call.invoke(plan.targets), device);
      } catch (const c10::OutOfMemoryError&) {
        throw;
      } catch (const c10::Error&) {
      }
    }
  }
  // If the CPU raises too, the fault was with the operands, and CUDA gets the next ones.
  const int refusals = std::exchange(plan.refusals, 0);
  const Stack results = call.invoke_on_host(plan.targets);
  plan.refusals = refusals;
  return collect(plan, results, device);
}

// A call that is run again must not warn twice.
struct HeldWarnings final : c10::WarningHandler {
  std::vector<c10::Warning> held;
  void process(const c10::Warning& warning) override { held.push_back(warning); }
};

// Note [Plans for all sizes]
// Python says once for a call's structure how it is served, and nothing of its sizes. The first tier
// has to run the call anyway, so the kernel's own results give the plan for each new size. Python
// hears of such a plan only if its tape is compiled. Null if the planner has to be asked after all.
inline std::shared_ptr<Plan> learn(Signature signature, int64_t id, const Route& route, const Operands& operands,
                                   c10::Device device, Outcome& outcome) {
  auto plan = std::make_shared<Plan>(std::move(signature), id);
  const Op& op = *plan->signature.op;
  plan->draws = route.draws, plan->targets = route.targets;
  AtenCall call(plan->signature, operands, device);
  if (!has_kernel(plan->signature, route.targets) || !call.is_safe()) return nullptr;
  const auto given = call.tensors;
  if (op.has_out)  // It may be resized, which must not happen to its memory.
    for (int64_t target : route.targets)
      if (plan->signature.is_out[target]) call.tensors[target] = given[target].new_empty_strided(given[target].sizes(), given[target].strides());
  Stack returned;
  HeldWarnings warnings;
  try {
    const c10::WarningUtils::WarningHandlerGuard holding(&warnings);
    returned = call.invoke(route.targets);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    if (device.is_cpu()) throw;
    return nullptr;
  }
  Words resized;
  for (int64_t target : route.targets) {
    if (call.tensors[target].sizes() == c10::IntArrayRef(plan->signature.tensors[target].sizes)) continue;
    TORCH_CHECK(plan->signature.is_out[target], "output with shape ", c10::IntArrayRef(plan->signature.tensors[target].sizes),
                " doesn't match the broadcast shape ", call.tensors[target].sizes());
    resized.push_back(target);
    plan->layouts.push_back(std::make_shared<Layout>(Layout::of(*call.tensors[target].unsafeGetTensorImpl()).dense()));
  }
  if (!resized.empty()) return plan->action = Action::kResizeFirst, plan->targets = resized, plan;
  for (const c10::Warning& warning : warnings.held) c10::warn(warning);
  for (int64_t target : route.targets)
    if (!given[target].is_same(call.tensors[target])) given[target].copy_(call.tensors[target]);

  const auto describe = [&](const c10::IValue& value, bool is_argument) -> Plan::Result {
    if (value.isInt()) return {Returned::kNumber, value.toInt()};
    if (!value.isTensor() || !value.toTensor().defined()) return {Returned::kUndefined, 0};
    const at::Tensor& tensor = value.toTensor();
    for (int64_t target : route.targets)
      if (is_argument && call.tensors[target].is_same(tensor)) return {Returned::kArgument, target};
    check_dtype(tensor.scalar_type());
    plan->layouts.push_back(std::make_shared<Layout>(Layout::of(*tensor.unsafeGetTensorImpl()).dense()));
    return {Returned::kNewStorage, int64_t(plan->layouts.size()) - 1, 0, *plan->layouts.back()};
  };
  for (size_t i = 0; i < returned.size(); ++i) {
    const bool is_list = returned[i].isList(), is_argument = op.handle.schema().returns()[i].alias_info();
    if (is_list) plan->results.push_back({Returned::kList, int64_t(returned[i].toListRef().size())});
    for (const c10::IValue& item : is_list ? returned[i].toListRef() : c10::ArrayRef<c10::IValue>(returned[i]))
      plan->results.push_back(describe(item, is_argument));
  }
  outcome = collect(*plan, returned, device);
  return plan;
}

}  // namespace xla_lite
