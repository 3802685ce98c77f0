// A new program runs a few tapes, then the first tier runs a few, and the quicker keeps them. The time
// from a tape's start to that of the next like it counts, as that includes waits and handovers.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

namespace xla_lite {

class Trial {
 public:
  explicit Trial(size_t runs) : runs_(runs) {}

  // Whether the program is to run the next tape.
  bool is_open() const { return in_xla_.size() < runs_ || is_won_ || runs_ == 0; }
  bool is_held() const { return runs_ > 0; }

  // Gives the verdict, once.
  std::optional<bool> note(bool was_in_xla, double seconds) {
    std::vector<double>& times = was_in_xla ? in_xla_ : on_kernels_;
    if (times.size() == runs_ || (!was_in_xla && is_open())) return {};
    times.insert(std::lower_bound(times.begin(), times.end(), seconds), seconds);
    if (on_kernels_.size() < runs_) return {};
    return is_won_ = in_xla_[runs_ / 2] <= on_kernels_[runs_ / 2];
  }

 private:
  size_t runs_;
  std::vector<double> in_xla_, on_kernels_;  // Sorted.
  bool is_won_ = false;
};

}  // namespace xla_lite
