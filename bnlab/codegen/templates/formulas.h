{# V is one value or a vector of them: `a - V{}` is a in every lane. In each activation, NaN stays NaN. #}
template <class V> FORMULA V relu(V v) { return v < V{} ? V{} : v; }
template <class V, class Real> FORMULA V leaky_relu(V v, Real alpha) { return v < V{} ? v * alpha : v; }
template <class V, class Real> FORMULA V clip(V v, Real low, Real high) {
  v = v < low ? low - V{} : v;
  return v > high ? high - V{} : v;
}
template <class V> FORMULA V sigmoid(V v) {
  const V small = exponential(v < V{} ? v : -v);  // exp(-|v|) can't overflow
  return (v < V{} ? small : 1 - V{}) / (1 + small);
}

// Within one channel, BN is a straight line in x. Only the backward pass uses `dx_scale`.
template <class V> struct alignas(16) alignas(V) Line { V mean, slope, offset, dx_scale; };
// Subtracting the mean first stays exact far from zero, where x * slope + offset would cancel.
template <class V> FORMULA V normalise(V x, Line<V> line) { return (x - line.mean) * line.slope + line.offset; }
// Rounds a line to Real. The mean's rounding error, unless it is NaN, goes into the offset.
template <class Real> FORMULA Line<Real> line_through(double mean, double slope, double offset) {
  const double error = mean - Real(mean);
  return {Real(mean), Real(slope), Real(error < 0 || error > 0 ? offset - error * slope : offset), 0};
}
