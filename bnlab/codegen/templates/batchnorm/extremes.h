// A channel is extreme if its line can't be trusted in Real: x - mean may overflow, or a coefficient is out of
// range. Its results may still be in range, so they are worked out one by one, in double, from the line's terms.
template <class Real> FORMULA bool is_extreme(Line<Real> line) { return magnitude(line.mean) > Range<Real>::LARGE; }
// A huge mean serves as the flag, so that a line needs no field for it.
template <class Real> FORMULA Line<Real> mark_extreme(Line<Real> line, bool extreme) {
  line.mean = extreme ? Real(Range<Real>::LARGEST) : line.mean;
  return line;
}

// Whether coefficient = factor * inv_std overflowed, or underflowed where x - mean is large enough to show it.
template <class Real> FORMULA bool left_range(Real coefficient, double factor, double inv_std) {
  const Real size = magnitude(coefficient);
  return (size > Range<Real>::LARGEST) | ((size < Range<Real>::SMALLEST) & (factor != 0) & (inv_std < 0.0625));
}

// a * b * c, in an order that leaves the range only if the result does.
FORMULA double safe_product(double a, double b, double c) {
  const auto normal = [](double v) { return magnitude(v) >= Range<double>::SMALLEST && is_finite(v); };
  if (normal(a * b)) return a * b * c;
  if (normal(b * c)) return b * c * a;
  return normal(a * c) || !is_finite(a * b) ? a * c * b : a * b * c;
}
// (x - mean) * b * c, even if x - mean overflows.
FORMULA double deviation_times(double x, double mean, double b, double c) {
  const bool halved = !is_finite(x - mean);
  return safe_product(halved ? 0.5 * x - 0.5 * mean : x - mean, b, c) * (halved ? 2 : 1);
}
