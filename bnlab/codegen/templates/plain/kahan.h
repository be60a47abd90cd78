{% set device = "__device__ " if target == "cuda" else "" %}
// A long sum of doubles drifts, and no wider type can hold it. So each addition's rounding error is
// taken off the next term (Kahan's method).
struct KahanSum {
  double total, error = 0;
  {{ device }}KahanSum(double start) : total(start) {}
  {{ device }}operator double() const { return total; }
  {{ device }}void operator+=(double term) {
    const double corrected = term - error, next = total + corrected;
    error = isfinite(next) ? (next - total) - corrected : 0;
    total = next;
  }
};
