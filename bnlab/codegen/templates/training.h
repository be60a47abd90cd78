// Both training passes reduce a channel to two sums, and partial sums merge by plain addition:
//   forward:  first = sum(x - shift),  second = sum((x - shift)^2),  shift = the channel's first value
//   backward: first = sum(dy),         second = sum(dy * (x - mean)), with the mean rounded as x is
// A short run of values is summed in the working type; all that follows is in double.
template <class V> struct alignas(16) alignas(V) Sums { V first, second; };

template <class V> FORMULA Sums<V> operator+(Sums<V> a, Sums<V> b) {
  return {a.first + b.first, a.second + b.second};
}
template <class V> FORMULA void add_moments(Sums<V>& sums, V x, V pivot) {
  sums.first += x - pivot;
  sums.second += (x - pivot) * (x - pivot);
}
template <class V> FORMULA void add_gradients(Sums<V>& sums, V x, V pivot, V dy) {
  sums.first += dy;
  sums.second += dy * (x - pivot);
}

// False if a run's squares overflowed, or may have underflowed with no eps to hide it.
template <class Real> FORMULA bool in_range(Real squares, double eps) {
  return is_finite(squares) & (squares > Real(eps > 1e-30 ? -1 : 1e-30));
}

// A run is summed about a pivot near its own mean, so nothing cancels. This moves it to the shift.
FORMULA Sums<double> recentre(Sums<double> run, double count, double pivot, double shift) {
  const double step = pivot - shift, first = run.first + count * step;
  return {first, run.second + step * (run.first + first)};
}

struct Moments { double mean, var; };
FORMULA Moments moments_of(Sums<double> sums, double shift, long long count) {
  const double share = 1.0 / larger(count, 1), step = sums.first * share;
  const double var = sums.second * share - step * step;
  return {shift + step, var < 0 ? 0 : var};
}
FORMULA double blend(double old, double batch, double weight, long long count) {
  return count ? (1 - weight) * old + weight * batch : old;
}

template <class V> FORMULA V relu_gradient(V dy, V y) { return y <= V{} ? V{} : dy; }

template <class Real> FORMULA double scale_gradient(Sums<double> sums, double mean, double inv_std) {
  return (sums.second - (mean - Real(mean)) * sums.first) * inv_std;
}

// dx = gain * (dy - mean(dy) - x_hat * mean(dy * x_hat)): dy plus a line in x, times the gain.
// The gain stays outside, or the slope would hold inv_std twice and leave the range of Real.
template <class Real>
FORMULA Line<Real> backward_line(double mean, double inv_std, double scale, double mean_dscale, double mean_dbias) {
  Line<Real> line = line_through<Real>(mean, -inv_std * mean_dscale, -mean_dbias);
  line.gain = Real(scale * inv_std);
  return line;
}
template <class V> FORMULA V input_gradient(V x, V dy, Line<V> line) {
  return ((x - line.mean) * line.slope + (dy + line.offset)) * line.gain;
}
