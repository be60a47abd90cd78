// Activations, for one value or a vector of them. NaN stays NaN.
template <class V> FORMULA V relu(V v) { return v < V{} ? V{} : v; }
template <class V, class Real> FORMULA V leaky_relu(V v, Real alpha) { return v < V{} ? v * alpha : v; }
template <class V, class Real> FORMULA V clip(V v, Real low, Real high) {
  v = v < low ? low - V{} : v;
  return v > high ? high - V{} : v;
}
template <class V> FORMULA V sigmoid(V v) {
  const V small = exponential(v < V{} ? v : -v);  // can't overflow
  return (v < V{} ? small : 1 - V{}) / (1 + small);
}

// Within one channel, BN is a line. Subtracting the mean first keeps it exact far from zero,
// where x * slope + offset would cancel. Only the backward pass uses `gain`.
template <class V> struct alignas(16) alignas(V) Line { V mean, slope, offset, gain; };

template <class V> FORMULA V normalise(V x, Line<V> line) { return (x - line.mean) * line.slope + line.offset; }

// What rounding the mean to Real loses goes into the offset.
template <class Real> FORMULA Line<Real> line_through(double mean, double slope, double offset) {
  const double lost = mean - Real(mean);
  return {Real(mean), Real(slope), Real(lost < 0 || lost > 0 ? offset - lost * slope : offset), 0};
}
