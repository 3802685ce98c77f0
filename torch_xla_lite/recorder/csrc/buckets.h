// Recognizes a tape, call by call, at sizes that it has never had.
//
// Note [Buckets beside the first tier]
// Python gives a bucket's tape as patterns: words, some of which stand for series, the functions of
// a few symbols. The first calls bind the symbols, and all later words must agree with them. A call
// that has no plan gets it from its pattern, since the bucket's program was traced for all these sizes.
// runtime/patterns.py encodes what is read here.
#pragma once

#include "plans.h"

namespace xla_lite {

struct Pattern {
  Words words, series;  // For each word, its series or one of `Stands`.

  explicit Pattern(Reader& reader) : words(reader.list()), series(reader.list()) {}
};

// Only the thread whose turn it is changes one.
struct Bucket {
  // `factor * product(terms) + addend + constant`. A symbol has no terms, and a range.
  struct Series {
    Words terms;
    int64_t factor, addend, constant, least, most;
  };
  struct Call {
    Pattern key, answer;
    std::vector<Words> checked_ranges;
  };

  int64_t name, work;
  Pattern words;
  Expected expected;  // Its calls are places in `calls`.
  std::vector<Series> series;
  std::vector<Call> calls;

  Bucket(int64_t name, int64_t trial_runs, Reader reader)
      : name(name), work(reader.word()), words(reader),
        expected{{}, reader.list(), reader.list(), reader.list(), reader.list(), false, Trial(trial_runs)} {
    for (int64_t count = reader.word(); count > 0; --count)
      series.push_back({reader.list(), reader.word(), reader.word(), reader.word(), reader.word(), reader.word()});
    for (int64_t count = reader.word(); count > 0; --count) {
      Call& call = calls.emplace_back(Call{Pattern(reader), Pattern(reader)});
      call.checked_ranges.resize(reader.word());
      for (Words& ranges : call.checked_ranges) ranges = reader.list();
    }
  }
};

// A bucket that a tape agrees with so far, and the values that its series have there.
class Binding {
 public:
  explicit Binding(std::shared_ptr<Bucket> given) : bucket(std::move(given)), values_(bucket->series.size(), kUnbound) {}

  std::shared_ptr<Bucket> bucket;
  int64_t admitted = -1;  // The plan that may come next.

  const Bucket::Call* admit(size_t position, c10::IntArrayRef key) {
    const Words& order = bucket->expected.calls;
    const Bucket::Call* call = position < order.size() ? &bucket->calls[order[position]] : nullptr;
    return call && matches(call->key, key) ? call : nullptr;
  }

  bool matches(const Pattern& pattern, c10::IntArrayRef words) {
    if (words.size() != pattern.words.size()) return false;
    for (size_t i = 0; i < words.size(); ++i) {
      const int64_t series = pattern.series[i];
      if (series >= 0 ? !bind(series, words[i]) : series == Stands::kForItself && words[i] != pattern.words[i]) return false;
    }
    return true;
  }

  std::optional<Words> filled(const Pattern& pattern) const {
    Words words = pattern.words;
    for (size_t i = 0; i < words.size(); ++i)
      if (pattern.series[i] >= 0 && (words[i] = values_[pattern.series[i]]) == kUnbound) return {};
    return words;
  }

  bool fits(const Tape& tape) {
    return size_t(tape.ops) == bucket->expected.calls.size() && matches(bucket->words, tape.words) &&
           !std::count(values_.begin(), values_.end(), kUnbound) && bucket->expected.serves(tape);
  }

  // The bucket's name, and the value of each symbol.
  Words described() const {
    Words out{bucket->name};
    for (size_t i = 0; i < values_.size(); ++i)
      if (bucket->series[i].terms.empty()) out.push_back(values_[i]);
    return out;
  }

 private:
  static constexpr int64_t kUnbound = 0;

  bool bind(int64_t series, int64_t value) {
    const Bucket::Series& own = bucket->series[series];
    if (value < own.least || value > own.most) return false;
    if (values_[series] != kUnbound) return values_[series] == value;
    values_[series] = value;
    for (size_t i = 0; i < values_.size(); ++i)
      if (!bucket->series[i].terms.empty() && !solve(i)) return false;
    return true;
  }

  // Binds the one unknown of a series' equation, or checks one that has none. A tape may show
  // `4 * n` before `n`.
  bool solve(size_t series) {
    const Bucket::Series& own = bucket->series[series];
    int64_t product = own.factor, rest = own.constant, unknowns = values_[series] == kUnbound, unknown = series;
    for (int64_t term : own.terms) {
      if (values_[term] == kUnbound) ++unknowns, unknown = term;
      else product *= values_[term];
    }
    if (own.addend >= 0 && values_[own.addend] == kUnbound) ++unknowns, unknown = own.addend;
    else if (own.addend >= 0) rest += values_[own.addend];
    if (unknowns != 1) return unknowns > 1 || values_[series] == product + rest;
    if (unknown == int64_t(series)) return bind(series, product + rest);
    if (unknown == own.addend) return bind(unknown, values_[series] - product - rest);
    return (values_[series] - rest) % product == 0 && bind(unknown, (values_[series] - rest) / product);
  }

  Words values_;
};

// The smallest bucket that serves the whole tape.
inline const Binding* fitting_bucket(Tape& tape) {
  const Binding* best = nullptr;
  for (const auto& binding : tape.bindings)
    if ((!best || binding->bucket->work < best->bucket->work) && binding->fits(tape)) best = binding.get();
  return best;
}

}  // namespace xla_lite
