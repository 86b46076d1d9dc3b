// AdamW in place, with the master weights that the CPU's kernel lacks.
#include <cmath>

#include "kernels.h"

namespace {
using Number = const phi::Scalar&;

void adamw(const Context& context, In weight, In gradient, In rate, In first, In second, Maybe,
           In first_power, In second_power, Maybe master, Maybe, Number beta1, Number beta2,
           Number epsilon, float rate_ratio, float decay, bool decays, bool, int64_t, bool, bool,
           bool, Out new_weight, Out new_first, Out new_second, Out, Out new_first_power,
           Out new_second_power, Out new_master) {
  require(master || weight.dtype() == DataType::FLOAT32, "half precision needs master weights");
  require(gradient.numel() == weight.numel(), "a gradient does not fit its weight");
  Values w = read(master ? *master : weight), g = read(gradient), m = read(first), v = read(second);
  const float b1 = beta1.to<float>(), b2 = beta2.to<float>(), step = read(rate)[0] * rate_ratio;
  float p1 = read(first_power)[0], p2 = read(second_power)[0];
  for (size_t i = 0; i < w.size(); ++i) {
    m[i] = b1 * m[i] + (1 - b1) * g[i];
    v[i] = b2 * v[i] + (1 - b2) * g[i] * g[i];
    w[i] *= 1 - step * decay * decays;
    w[i] -= step * m[i] / (1 - p1) / (std::sqrt(v[i] / (1 - p2)) + epsilon.to<float>());
  }
  write(context, w.data(), new_weight);
  if (master) write(context, w.data(), new_master);
  write(context, m.data(), new_first);
  write(context, v.data(), new_second);
  write(context, &(p1 *= b1), new_first_power);
  write(context, &(p2 *= b2), new_second_power);
}

const bool added = (add("adamw", adamw, kReal, {6, 7}), true);
}  // namespace
