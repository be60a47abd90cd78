template <class V> FORMULA V relu_gradient(V dy, V y) { return y <= V{} ? V{} : dy; }

// What a channel's line is made from.
struct Backward { double mean, inv_std, scale, mean_dscale, mean_dbias; };

// dx = gain * (dy - mean(dy) - x_hat * mean(dy * x_hat)): dy plus a line in x, times the gain.
// The gain stays outside, or the slope would hold inv_std twice and leave the range of Real.
template <class Real> FORMULA Line<Real> line_from(Backward terms) {
  Line<Real> line = line_through<Real>(terms.mean, -terms.inv_std * terms.mean_dscale, -terms.mean_dbias);
  line.gain = Real(terms.scale * terms.inv_std);
  // An infinite gradient, which loss scaling gives now and then, needs no care.
  const double size = 0.5 * magnitude(terms.mean_dscale) + 0.5 * magnitude(terms.mean_dbias);
  const bool lost = is_lost(line.slope, terms.mean_dscale, terms.inv_std) | is_lost(line.gain, terms.scale, terms.inv_std);
  return marked(line, (lost | (size > Range<Real>::LARGE)) & (size <= Range<double>::LARGEST));
}
template <class V> FORMULA V input_gradient(V x, V dy, Line<V> line) {
  return ((x - line.mean) * line.slope + (dy + line.offset)) * line.gain;
}
// With stored statistics, nothing flows through them.
template <class V> FORMULA V direct_gradient(V dy, Line<V> line) { return dy * line.gain; }

// The same two in any channel, extreme or not.
template <class Real> RARE Real input_gradient(Real x, Real dy, Backward terms) {
  const Line<Real> line = line_from<Real>(terms);
  if (!is_extreme(line)) return input_gradient(x, dy, line);
  const bool large = magnitude(dy) + magnitude(terms.mean_dscale) + magnitude(terms.mean_dbias) > Range<double>::LARGE;
  const double unit = large ? 0x1p-64 : 1, back = large ? 0x1p64 : 1;
  const double through_var = deviation_times(x, terms.mean, terms.inv_std, terms.mean_dscale * unit);
  const double direct = dy * unit - terms.mean_dbias * unit - through_var;
  const bool wide = terms.inv_std < 1;
  return Real(times(direct, terms.inv_std * (wide ? back : 1), terms.scale * (wide ? 1 : back)));
}
template <class Real> RARE Real direct_gradient(Real dy, Backward terms) {
  const Line<Real> line = line_from<Real>(terms);
  return is_extreme(line) ? Real(times(dy, terms.inv_std, terms.scale)) : direct_gradient(dy, line);
}
