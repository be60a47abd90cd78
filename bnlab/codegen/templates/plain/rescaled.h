// (x - mean) / std_dev * scale + bias, where a step on the way may leave the range of a double.
// frexp splits each factor into digits and a power of two, and ldexp joins them again.
{{ "__device__ " if target == "cuda" else "" }}inline double rescaled(double x, double mean, double std_dev, double scale, double bias) {
  const bool halve = isinf(x - mean);
  const double deviation = halve ? x / 2 - mean / 2 : x - mean;
  int a, b, c;
  const double digits = frexp(deviation, &a) / frexp(std_dev, &b) * frexp(scale, &c);
  const int power = a - b + c + halve;
  const double scaled = ldexp(digits, power);
  return isinf(scaled) ? 2 * (ldexp(digits, power - 1) + bias / 2) : scaled + bias;
}
