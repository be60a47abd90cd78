{# V is one value or a vector of them: `a - V{}` is a in every lane. In each activation, NaN stays NaN. #}
template <class V> FORMULA V at_least(V v, V bound) { return v < bound ? bound : v; }
template <class V> FORMULA V at_most(V v, V bound) { return v > bound ? bound : v; }
template <class V> FORMULA V relu(V v) { return at_least(v, V{}); }
template <class V, class Real> FORMULA V leaky_relu(V v, Real alpha) { return v < V{} ? v * alpha : v; }
template <class V, class Real> FORMULA V clip(V v, Real low, Real high) { return at_most(at_least(v, low - V{}), high - V{}); }
template <class V, class Real> FORMULA V hard_sigmoid(V v, Real alpha, Real beta) { return clip(v * alpha + beta, Real(0), Real(1)); }
template <class V, class Real> FORMULA V hard_swish(V v, Real alpha, Real beta) { return v * hard_sigmoid(v, alpha, beta); }
template <class V, class Real> FORMULA V elu(V v, Real alpha) { return v < V{} ? alpha * exp_minus_one(v) : v; }
template <class V, class Real> FORMULA V selu(V v, Real alpha, Real gamma) { return gamma * elu(v, alpha); }
template <class V, class Test> FORMULA V indicator(Test test) { return test ? 1 - V{} : V{}; }
template <class V, class Real> FORMULA V celu(V v, Real alpha) {
  const V scaled = v / alpha;  // positive if alpha is negative
  return v < V{} ? alpha * (scaled > 1 ? exponential(scaled) - 1 : exp_minus_one(scaled)) : v;
}
template <class V> FORMULA V softsign(V v) { return v / (1 + magnitude(v)); }
template <class V> FORMULA V floored_mod(V v, V divisor) {
  const V rest = truncated_mod(v, divisor);
  return rest != V{} && (v < V{}) != (divisor < V{}) ? rest + divisor : rest;
}
template <class V> FORMULA V sign_of(V v) { return v < V{} ? -1 - V{} : v > V{} ? 1 - V{} : v; }
template <class V> FORMULA V sigmoid(V v) {
  const V small = exponential(v < V{} ? v : -v);  // exp(-|v|) can't overflow
  return (v < V{} ? small : 1 - V{}) / (1 + small);
}
template <class V, class Real> FORMULA V swish(V v, Real alpha) { return v * sigmoid(v * alpha); }
template <class V> FORMULA V softplus(V v) {
  const V small = exponential(-magnitude(v)), sum = 1 + small;
  return relu(v) + (logarithm(sum) + (small - (sum - 1)) / sum);  // the last term is what the sum rounded off
}
template <class V, class Real> FORMULA V gelu(V v, Real scale) { return v / 2 * (1 + error_function(v * scale)); }
// v / 2 * (1 + tanh(u)) is v * sigmoid(2 u).
template <class V, class Real> FORMULA V gelu_tanh(V v, Real linear, Real cubic) { return v * sigmoid(v * (linear + cubic * v * v)); }

// Within one channel, BN is a straight line in x. Only the backward pass uses `dx_scale`.
template <class V> struct alignas(16) alignas(V) Line { V mean, slope, offset, dx_scale; };
// Subtracting the mean first stays exact far from zero, where x * slope + offset would cancel.
template <class V> FORMULA V normalise(V x, Line<V> line) { return (x - line.mean) * line.slope + line.offset; }
// Rounds a line to Real. The mean's rounding error, unless it is NaN, goes into the offset.
template <class Real> FORMULA Line<Real> line_through(double mean, double slope, double offset) {
  const double error = mean - Real(mean);
  return {Real(mean), Real(slope), Real(error < 0 || error > 0 ? offset - error * slope : offset), 0};
}
