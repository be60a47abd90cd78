template <class V> FORMULA void add_moments(Sums<V>& sums, V x, V pivot) {
  sums.first += x - pivot;
  sums.second += (x - pivot) * (x - pivot);
}

// A run is summed about a pivot near its own mean, so nothing cancels. This moves it to the shift.
// For float data the shift is the channel's first value: double has the digits to spare, wherever that lies.
FORMULA Sums<double> recentre(Sums<double> run, double count, double pivot, double shift) {
  const double step = pivot - shift, first = run.first + count * step;
  return {first, run.second + step * (run.first + first)};
}

struct Moments { double mean, var, inv_std; };
FORMULA Moments moments_of(Sums<double> sums, double shift, long long count, double eps) {
  const double share = 1.0 / larger(count, 1), step = sums.first * share;
  const double spread = sums.second * share - step * step, var = spread < 0 ? 0 : spread;
  return {shift + step, var, inverse_sqrt(var + eps)};
}
FORMULA double blend(double old, double batch, double weight, long long count) {
  return count ? (1 - weight) * old + weight * batch : old;
}
