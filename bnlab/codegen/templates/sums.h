// One chain of n additions drifts by up to n roundings. So a long sum is taken in runs, and each is carried into
// the total. What that addition rounds off starts the next run (Kahan's method), so only a run's length counts.
template <class V> FORMULA void carry(V& total, V& run) {
  const V sum = total + run, error = run - (sum - total);
  total = sum, run = error - error == 0 ? error : V{};  // an infinite sum must not turn into NaN
}
constexpr int PRODUCT_RUN = 256;  // a matrix product's terms in a run

// term(first) + term(first + STEP) + ..., short of `end`.
template <int STEP = 1, class Term> FORMULA double long_sum(long long first, long long end, Term term) {
  constexpr int RUN = 64;
  double total = 0, run = 0;
  for (; end - first > RUN * STEP; carry(total, run)) {
    for (int k = 0; k < RUN; ++k, first += STEP) run += term(first);
    if (run != run) return run;
  }
  for (long long i = first; i < end; i += STEP) run += term(i);
  return total + run;
}

// term(0) + ... + term(count - 1) by Kahan's method: slow, but little code for a path that is seldom taken.
template <class Term> FORMULA double rare_sum(long long count, Term term) {
  double total = 0, run = 0;
{% if target == "cuda" %}
#pragma unroll 1
{% endif %}
  for (long long i = 0; i < count && total == total; ++i) carry(total, run += term(i));
  return total + run;
}
