// For double data there is no wider type to sum in. So each part keeps a shift of its own, and adding two parts
// moves both to their joint mean (Chan's method).
struct alignas(16) ShiftedSums { double first, second, count, shift; };
FORMULA Sums<double> sums_of(ShiftedSums part) { return {part.first, part.second}; }

FORMULA ShiftedSums operator+(ShiftedSums a, ShiftedSums b) {
  const double count = a.count + b.count, from = a.count > 0 ? a.shift : b.shift;
  const double shift = from + (a.first + b.first + b.count * (b.shift - from)) / (count > 0 ? count : 1);
  const Sums<double> sums = recentre(sums_of(a), a.count, a.shift, shift) + recentre(sums_of(b), b.count, b.shift, shift);
  return {sums.first, sums.second, count, shift};
}

// A run's pivot is the mean of its first few values. Without the lowest and the highest, no one outlier can drag it off.
template <class V> struct PivotSample {
  V sum = {}, low = Range<double>::LARGEST - V{}, high = -Range<double>::LARGEST - V{};
};
template <class V> FORMULA void add_sample(PivotSample<V>& sample, V x) {
  sample.sum += x, sample.low = x < sample.low ? x : sample.low, sample.high = x > sample.high ? x : sample.high;
}
template <class V> FORMULA V trimmed_mean(PivotSample<V> sample, int count) {
  return (count > 2 ? sample.sum - sample.low - sample.high : sample.sum) * (1.0 / (count > 2 ? count - 2 : count));
}

// Double has no wider type for squares that overflow or underflow, so the channel is summed again at another scale.
template <class At> RARE Moments moments_again(ShiftedSums sums, long long count, double eps, At x) {
  const bool tiny = is_finite(sums.second) && magnitude(sums.shift) < 0x1p-400;
  const double unit = tiny ? 0x1p600 : 0x1p-600, back = tiny ? 0x1p-600 : 0x1p600, start = x(0) * unit;
  const double mean = start + rare_sum(count, [=](long long j) { return x(j) * unit - start; }) / count;
  if (!is_finite(mean)) return {mean, mean - mean, mean - mean};
  const auto deviation = [=](long long j) { return x(j) * unit - mean; };
  const auto square = [=](long long j) { return deviation(j) * deviation(j); };
  const Moments scaled = moments_of({rare_sum(count, deviation), rare_sum(count, square)}, mean, count, eps * unit * unit);
  const double var = scaled.var * back * back;
  const bool ordinary = is_finite(var) && (!tiny || eps > 0x1p-900);
  return {scaled.mean * back, var, ordinary ? inverse_sqrt(var + eps) : scaled.inv_std * unit};
}
