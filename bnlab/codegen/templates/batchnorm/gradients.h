template <class V> FORMULA void add_gradients(Sums<V>& sums, V x, V pivot, V dy) {
  sums.first += dy;
  sums.second += dy * (x - pivot);
}
// The pivot is the mean rounded to Real, or 0 if that overflows.
template <class Real> FORMULA Real finite_pivot(Real pivot) { return is_finite(pivot) ? pivot : 0; }

// mean_dscale and mean_dbias are dscale and dbias over the number of values.
struct Gradients { double dscale, dbias, mean_dscale, mean_dbias; };
template <class Real> FORMULA Gradients gradients_of(Sums<double> sums, double mean, double inv_std, long long count) {
  const double dscale = (sums.second - (mean - finite_pivot(Real(mean))) * sums.first) * inv_std;
  const double inv_count = 1.0 / larger(count, 1);
  return {dscale, sums.first, dscale * inv_count, sums.first * inv_count};
}
