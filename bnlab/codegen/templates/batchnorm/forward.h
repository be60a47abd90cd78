// What a channel's line is made from.
struct ForwardTerms { double mean, inv_std, scale, bias; };

template <class Real> FORMULA Line<Real> line_from(ForwardTerms terms) {
  const Line<Real> line = line_through<Real>(terms.mean, terms.scale * terms.inv_std, terms.bias);
  return mark_extreme(line, left_range(line.slope, terms.scale, terms.inv_std) | (magnitude(line.offset) > Range<Real>::LARGE));
}

// y in any channel, extreme or not.
template <class Real> RARE Real careful_normalise(Real x, ForwardTerms terms) {
  const Line<Real> line = line_from<Real>(terms);
  if (!is_extreme(line)) return normalise(x, line);
  const double unit = magnitude(terms.bias) > Range<double>::LARGE ? 0.5 : 1;  // the bias may undo an overflow
  return Real((deviation_times(x, terms.mean, terms.inv_std, terms.scale * unit) + terms.bias * unit) * (unit < 1 ? 2 : 1));
}
