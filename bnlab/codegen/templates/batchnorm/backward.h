template <class V> FORMULA V relu_gradient(V dy, V y) { return y <= V{} ? V{} : dy; }

// What a channel's line is made from.
struct BackwardTerms { double mean, inv_std, scale, mean_dscale, mean_dbias; };

// dx = dx_scale * (dy - mean(dy) - x_hat * mean(dy * x_hat)), where dx_scale = scale * inv_std.
// That is dy plus a line in x, times dx_scale. dx_scale stays outside, or the slope would hold inv_std twice and
// leave the range of Real.
template <class Real> FORMULA Line<Real> line_from(BackwardTerms terms) {
  Line<Real> line = line_through<Real>(terms.mean, -terms.inv_std * terms.mean_dscale, -terms.mean_dbias);
  line.dx_scale = Real(terms.scale * terms.inv_std);
  // Huge sums make a channel extreme. Infinite ones, which loss scaling gives now and then, need no slow path.
  const double size = 0.5 * magnitude(terms.mean_dscale) + 0.5 * magnitude(terms.mean_dbias);
  const bool out_of_range = left_range(line.slope, terms.mean_dscale, terms.inv_std) | left_range(line.dx_scale, terms.scale, terms.inv_std);
  return mark_extreme(line, (out_of_range | (size > Range<Real>::LARGE)) & (size <= Range<double>::LARGEST));
}
template <class V> FORMULA V input_gradient(V x, V dy, Line<V> line) {
  return ((x - line.mean) * line.slope + (dy + line.offset)) * line.dx_scale;
}
// dx where the statistics were stored ones, through which no gradient flows.
template <class V> FORMULA V direct_gradient(V dy, Line<V> line) { return dy * line.dx_scale; }

// dx in any channel, extreme or not.
template <class Real> RARE Real careful_input_gradient(Real x, Real dy, BackwardTerms terms) {
  const Line<Real> line = line_from<Real>(terms);
  if (!is_extreme(line)) return input_gradient(x, dy, line);
  const bool large = magnitude(dy) + magnitude(terms.mean_dscale) + magnitude(terms.mean_dbias) > Range<double>::LARGE;
  const double unit = large ? 0x1p-64 : 1, back = large ? 0x1p64 : 1;
  const double through_var = deviation_times(x, terms.mean, terms.inv_std, terms.mean_dscale * unit);
  const double direct = dy * unit - terms.mean_dbias * unit - through_var;
  const bool wide = terms.inv_std < 1;
  return Real(safe_product(direct, terms.inv_std * (wide ? back : 1), terms.scale * (wide ? 1 : back)));
}
// dx for stored statistics in any channel, extreme or not.
template <class Real> RARE Real careful_direct_gradient(Real dy, BackwardTerms terms) {
  const Line<Real> line = line_from<Real>(terms);
  return is_extreme(line) ? Real(safe_product(dy, terms.inv_std, terms.scale)) : direct_gradient(dy, line);
}
