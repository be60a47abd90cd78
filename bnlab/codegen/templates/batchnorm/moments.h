template <class V> FORMULA void add_moments(Sums<V>& sums, V x, V pivot) {
  sums.first += x - pivot;
  sums.second += (x - pivot) * (x - pivot);
}

// A run is summed about a pivot near its own mean, so nothing cancels. This turns sums about the pivot into sums
// about the shift, which all of a channel's runs share.
// For float data the shift is the channel's first value: double has enough digits, however far from the mean that is.
FORMULA Sums<double> recentre(Sums<double> run, double count, double pivot, double shift) {
  const double step = pivot - shift, first = run.first + count * step;
  return {first, run.second + step * (run.first + first)};
}

struct Moments { double mean, var, inv_std; };
FORMULA Moments moments_of(Sums<double> sums, double shift, long long count, double eps) {
  const double inv_count = 1.0 / larger(count, 1), step = sums.first * inv_count;
  const double spread = sums.second * inv_count - step * step, var = spread < 0 ? 0 : spread;
  return {shift + step, var, inverse_sqrt(var + eps)};
}
// An empty batch leaves a running statistic as it was.
FORMULA double running_average(double old, double batch, double weight, long long count) {
  return count ? (1 - weight) * old + weight * batch : old;
}
