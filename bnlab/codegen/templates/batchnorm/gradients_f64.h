// Double has no wider type for sums that leave its range. So the channel is summed again, with each x normalised
// first, and with dy scaled down if a sum still overflows.
template <class X, class Dy> RARE Gradients gradients_again(double mean, double inv_std, long long count, X x, Dy dy) {
  for (double unit = 1;; unit = 0x1p-64) {
    const double dscale = rare_sum(count, [=](long long j) { return deviation_times(x(j), mean, inv_std, dy(j) * unit); });
    const double dbias = rare_sum(count, [=](long long j) { return dy(j) * unit; });
    if (unit < 1 || is_finite(dscale + dbias)) return {dscale / unit, dbias / unit, dscale / count / unit, dbias / count / unit};
  }
}
