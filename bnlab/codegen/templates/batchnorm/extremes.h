// A channel is extreme if its line can't be trusted in Real: x - mean may overflow, or a coefficient is out of
// range. Its results may still be in range, so they are worked out one by one, in double, from the line's terms.
template <class Real> FORMULA bool is_extreme(Line<Real> line) { return magnitude(line.mean) > Range<Real>::LARGE; }
template <class Real> FORMULA Line<Real> marked(Line<Real> line, bool extreme) {
  line.mean = extreme ? Real(Range<Real>::LARGEST) : line.mean;
  return line;
}

// Whether factor * inv_std overflowed, or underflowed in a channel wide enough to magnify what was lost.
template <class Real> FORMULA bool is_lost(Real coefficient, double factor, double inv_std) {
  const Real size = magnitude(coefficient);
  return (size > Range<Real>::LARGEST) | ((size < Range<Real>::SMALLEST) & (factor != 0) & (inv_std < 0.0625));
}

// a * b * c, in an order that leaves the range only if the result does.
FORMULA double times(double a, double b, double c) {
  const auto normal = [](double v) { return magnitude(v) >= Range<double>::SMALLEST && is_finite(v); };
  if (normal(a * b)) return a * b * c;
  if (normal(b * c)) return b * c * a;
  return normal(a * c) || !is_finite(a * b) ? a * c * b : a * b * c;
}
FORMULA double deviation_times(double x, double mean, double b, double c) {
  const bool halved = !is_finite(x - mean);
  return times(halved ? 0.5 * x - 0.5 * mean : x - mean, b, c) * (halved ? 2 : 1);
}
