// What an op demands of its tensors' values. CUDA's kernels meet a bad index with an assertion that
// ends the process, so this is checked before them, and at the call for values that the host knows.
#pragma once

#include "attention.h"

namespace xla_lite {

struct Requirement {
  at::Tensor values;
  double low, high;  // Both inclusive.
  std::optional<int64_t> allowed, forbidden;  // Whatever the bounds say.
  bool is_offsets = false;  // They never fall,
  bool starts_anywhere = false;  // and as a rule start at zero.
};

using Requirements = c10::SmallVector<Requirement, 2>;

// Nothing if no list of requirements can tell.
inline std::optional<Requirements> requirements_of(int64_t precondition, c10::ArrayRef<c10::IValue> arguments) {
  Requirements found;
  const auto tensor = [&](size_t i) -> const at::Tensor& { return arguments[i].toTensor(); };
  const auto index = [&](const c10::IValue& value, int64_t size, bool wraps = false) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back({value.toTensor(), wraps ? -double(size) : 0, size - 1.0});
  };
  switch (precondition) {
    case Precondition::kRows:
      index(arguments[1], tensor(0).dim() ? tensor(0).size(0) : 0);
      break;
    case Precondition::kRowsOfGradient:
      index(arguments[1], arguments[2].toInt());
      break;
    case Precondition::kBags:
      index(arguments[1], tensor(0).dim() ? tensor(0).size(0) : 0);
      found.push_back({tensor(2), 0, double(tensor(1).numel()), {}, {}, true});
      break;
    case Precondition::kRowsOfBags:
      index(arguments[1], arguments[6].toInt());
      break;
    case Precondition::kGroups: {
      const at::Tensor &a = tensor(0), &b = tensor(1);
      if (!arguments[2].isTensor() || a.dim() < 2 || b.dim() < 2) break;
      // The kernel for bfloat16 also asserts that groups along an innermost dimension are aligned.
      const bool is_innermost = a.dim() == 3 || (b.dim() == 3 ? a.stride(1) != 1 : a.stride(1) == 1 || b.stride(1) != 1);
      if (is_innermost && a.dtype() == at::kBFloat16) return std::nullopt;
      const int64_t size = a.dim() == 3 ? b.size(1) : b.dim() == 3 ? a.size(0) : std::min(a.size(1), b.size(0));
      found.push_back({tensor(2), 0, double(size), {}, {}, true, true});
      break;
    }
    case Precondition::kAlongDim:
    case Precondition::kAlongDimWrapping: {
      const int64_t dim = arguments[1].toInt(), rank = tensor(0).dim();
      index(arguments[2], -rank <= dim && dim < rank ? tensor(0).size(dim) : 1, precondition == Precondition::kAlongDimWrapping);
      break;
    }
    case Precondition::kFlat:
      index(arguments[1], tensor(0).numel(), true);
      break;
    case Precondition::kAdvanced:
    case Precondition::kVouched: {
      int64_t dim = 0;
      for (const c10::IValue& item : arguments[1].toListRef()) {
        const at::Tensor given = tensor_or_undefined(item);
        const bool is_mask = given.defined() && given.itemsize() == 1;
        if (!is_mask && dim < tensor(0).dim()) index(item, tensor(0).size(dim), true);
        dim += is_mask ? given.dim() : 1;
      }
      break;
    }
    case Precondition::kClasses:
    case Precondition::kClassesOfGradient: {
      const size_t scores = precondition == Precondition::kClassesOfGradient, target = scores + 1, ignored = scores + 4;
      index(arguments[target], tensor(scores).dim() ? tensor(scores).size(tensor(scores).dim() > 1) : 0);
      if (!found.empty()) found.back().allowed = arguments[ignored].toInt();
      break;
    }
    case Precondition::kProbabilities:
      for (size_t i : {0, 1}) found.push_back({tensor(i), 0, 1});
      break;
    case Precondition::kDivisor: {
      const auto is_whole = [](const c10::IValue& x) {
        return x.isTensor() ? c10::isIntegralType(x.toTensor().scalar_type(), true) : x.isInt() || x.isBool();
      };
      const bool is_true_division = arguments.size() > 2 && arguments[2].isNone();
      if (!is_whole(arguments[0]) || !is_whole(arguments[1]) || is_true_division) break;
      if (arguments[1].isTensor()) found.push_back({tensor(1), -INFINITY, INFINITY, {}, 0});
      else if (!arguments[1].toScalar().toBool()) return std::nullopt;
      break;
    }
    case Precondition::kSorter:
      if (std::count_if(arguments.begin() + 2, arguments.end(), [](const auto& x) { return x.isTensor(); })) return std::nullopt;
      break;
    case Precondition::kByKernel:  // CUDA's raises an exception, as the CPU's does.
    case Precondition::kUnknown:
      return std::nullopt;
  }
  return found;
}

inline int64_t hash_of_view(const at::Tensor& values) {
  Words words{values.storage_offset()};
  put_layout(words, *values.unsafeGetTensorImpl());
  return hash_words(words);
}

// Stands for every view of a storage that has this one's dtype and flags.
inline int64_t hash_of_any_view(const at::Tensor& values) {
  return hash_words(Words{int64_t(values.scalar_type()), flags_of(*values.unsafeGetTensorImpl())});
}

// Without a look at the values.
inline bool was_met(const Requirement& requirement, const Extremes* known) {
  if (!known || requirement.forbidden || requirement.is_offsets) return false;
  const int64_t view = hash_of_view(requirement.values), any_view = hash_of_any_view(requirement.values);
  return std::any_of(known->begin(), known->end(), [&](const auto& x) {
    const auto [name, least, greatest] = x;
    return (name == view || name == any_view) && requirement.low <= least && greatest <= requirement.high;
  });
}

// `values` is the requirement's tensor where it can be read. On a GPU that is a wait.
inline bool is_met(const Requirement& requirement, const at::Tensor& values, Extremes* known) {
  if (values.numel() == 0 || values.is_complex()) return true;
  const int64_t view = hash_of_view(values);
  const auto extremes_of = [](const at::Tensor& x) {
    const auto [least, greatest] = x.aminmax();
    if (x.is_cpu()) return std::pair(least.item<double>(), greatest.item<double>());
    const at::Tensor both = ATEN("stack", std::vector{least, greatest}, 0)[0].toTensor().cpu();
    return std::pair(both[0].item<double>(), both[1].item<double>());
  };
  Extremes scratch;
  Extremes& all = known && known->size() < 16 ? *known : scratch;
  auto found = std::find_if(all.begin(), all.end(), [&](const auto& x) { return std::get<0>(x) == view; });
  if (found == all.end()) found = all.insert(all.end(), std::tuple_cat(std::tuple(view), extremes_of(unexpanded(values))));
  auto [_, least, greatest] = *found;
  const auto within = [&] { return requirement.low <= least && greatest <= requirement.high; };
  if (!within() && requirement.allowed)
    std::tie(least, greatest) = extremes_of(values.masked_fill(values.eq(*requirement.allowed), requirement.low));
  if (!within()) return false;
  if (requirement.forbidden && least <= *requirement.forbidden && *requirement.forbidden <= greatest)
    return !values.eq(*requirement.forbidden).any().item<bool>();
  if (!requirement.is_offsets) return true;
  const at::Tensor offsets = values.cpu().flatten();
  return (requirement.starts_anywhere || least == 0) && offsets.diff().ge(0).all().item<bool>();
}

}  // namespace xla_lite
