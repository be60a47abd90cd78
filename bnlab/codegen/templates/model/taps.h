// The N elements that make one result: their offsets and weights. A result that lies `outside` is the fill value.
template <class Real, int N> struct Taps { long long at[N]; Real weight[N]; bool outside; };
// The taps along two axes together: each of one with each of the other.
template <class Real, int M, int N> FORMULA Taps<Real, M * N> crossed(const Taps<Real, M>& a, const Taps<Real, N>& b) {
  Taps<Real, M * N> both;
  for (int k = 0; k < M * N; ++k) both.at[k] = a.at[k / N] + b.at[k % N], both.weight[k] = a.weight[k / N] * b.weight[k % N];
  both.outside = a.outside || b.outside;
  return both;
}
template <class Real, int N> FORMULA void make_weights_add_up(Taps<Real, N>& taps) {
  Real total = 0;
  for (int k = 0; k < N; ++k) total += taps.weight[k];
  for (int k = 0; k < N; ++k) taps.weight[k] /= total;
}

// An index that may lie past either end of an axis, brought inside.
FORMULA long long clamped(long long index, long long length) { return larger(smaller(index, length - 1), 0); }
FORMULA long long wrapped(long long index, long long length) { return index % length + (index % length < 0 ? length : 0); }
FORMULA long long reflected(long long index, long long length) {
  const long long period = larger(2 * length - 2, 1), phase = wrapped(index, period);
  return phase < length ? phase : period - phase;
}

// The weight of a neighbour at distance d.
template <class Real> FORMULA Real linear_weight(Real d) { return d < 1 ? 1 - d : 0; }
template <class Real> FORMULA Real cubic_weight(Real d, Real a) {
  return d < 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? a * (d - 1) * (d - 2) * (d - 2) : 0;
}
