// The samplers of lowerings/rejection.py, element by element on the host.
#pragma once

#include "random_bits.h"

namespace xla_lite {

class ElementSampler {
 public:
  ElementSampler(const RandomBits& random, uint64_t index, uint64_t count) : random_(random), index_(index), count_(count) {}

  double binomial(double trials, double p) const {
    if (trials <= 0 || p <= 0) return 0;
    return p >= 1 ? trials : p > 0.5 ? trials - successes(trials, 1 - p) : successes(trials, p);
  }

  double poisson(double rate) const {
    TORCH_CHECK(rate >= 0, "invalid Poisson rate, expected rate to be non-negative");
    const double trials = 0x1p60 * std::max(rate, 1.0);
    return binomial(trials, rate / trials);
  }

  double log_gamma(double alpha) const {
    const double d = (alpha < 1 ? alpha + 1 : alpha) - 1.0 / 3;
    const double base = std::log(d) + (alpha < 1 ? std::log(draw(0, 0)) / alpha : 0);
    for (int attempt = 1; alpha > 0 && alpha < INFINITY && attempt <= kMostAttempts; ++attempt) {
      const double z = normal(attempt), log_cube = 3 * std::log1p(z / std::sqrt(9 * d));
      if (std::log(draw(attempt, 2)) < z * z / 2 + d * (log_cube - std::expm1(log_cube))) return base + log_cube;
    }
    return base;
  }

 private:
  static constexpr int kMostAttempts = 64, kDraws = 3;
  static constexpr double kSmallMean = 30, kHuge = 1e9;

  double draw(int attempt, int which) const { return random_.open_unit((kDraws * attempt + which) * count_ + index_); }
  double normal(int attempt) const { return std::sqrt(-2 * std::log(draw(attempt, 0))) * std::cos(2 * M_PI * draw(attempt, 1)); }

  double by_inversion(double trials, double p) const {
    double k = 0, rest = draw(0, 0), mass = std::exp(trials * std::log1p(-p));
    for (; rest > mass && k + 1 <= trials && (k < trials * p || mass > 0x1p-52); ++k)
      rest -= mass, mass = mass * (trials - k) / (k + 1) * (p / (1 - p));
    return k;
  }

  double successes(double trials, double p) const {
    if (trials * p < kSmallMean) return by_inversion(trials, p);
    const double mean = trials * p, mode = std::floor((trials + 1) * p), variance = mean * (1 - p), log_odds = std::log(p / (1 - p));
    const double width = std::sqrt(8 / M_E) * std::sqrt(variance + 0.5) + (3 - std::sqrt(12 / M_E));
    for (int attempt = 1; variance < kHuge && attempt <= kMostAttempts; ++attempt) {
      const double u = draw(attempt, 0), k = std::floor(mean + 0.5 + width * (draw(attempt, 1) - 0.5) / u);
      if (k < 0 || k > trials) continue;
      const double failures = trials > kHuge ? (k - mode) * std::log(trials - (k + mode - 1) / 2)
                                             : std::lgamma(trials - mode + 1) - std::lgamma(trials - k + 1);
      if (2 * std::log(u) <= std::lgamma(mode + 1) - std::lgamma(k + 1) + failures + (k - mode) * log_odds) return k;
    }
    const double z = normal(0);
    return std::floor(mean + std::sqrt(variance) * z + (1 - 2 * p) * (z * z - 1) / 6 + 0.5);
  }

  const RandomBits& random_;
  const uint64_t index_, count_;
};

// Calls `sample` with each element's sampler and its two parameters. Gives float64 on the host.
inline at::Tensor sample_each(const at::Tensor& first, const at::Tensor& second, const RandomBits& random, auto sample) {
  const auto on_host = [&](const at::Tensor& x) { return x.to(c10::kCPU, at::kDouble).expand_as(first).contiguous(); };
  const at::Tensor a = on_host(first), b = second.is_same(first) ? a : on_host(second), result = a.new_empty(a.sizes());
  const double *as = a.const_data_ptr<double>(), *bs = b.const_data_ptr<double>();
  double* const out = result.mutable_data_ptr<double>();
  for (int64_t i = 0, count = a.numel(); i < count; ++i) out[i] = sample(ElementSampler(random, i, count), as[i], bs[i]);
  return result;
}

}  // namespace xla_lite
