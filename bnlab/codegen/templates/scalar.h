{% if target == "cuda" %}
#define FORMULA __device__ __forceinline__
#define RARE __device__ __forceinline__  // for paths that are seldom taken; inline too, as a call would need a stack
#define SIZES __host__ __device__ inline
{% else %}
#define FORMULA static inline __attribute__((always_inline))
#define RARE static __attribute__((noinline, cold, unused))  // for paths that are seldom taken
#define SIZES static inline
{% endif %}
SIZES long long smaller(long long a, long long b) { return a < b ? a : b; }
SIZES long long larger(long long a, long long b) { return a > b ? a : b; }
SIZES long long ceil_div(long long a, long long b) { return b > 1 ? (a + b - 1) / b : a; }
SIZES long long ceil_pow2(long long a) {
  long long power = 1;
  while (power < a) power *= 2;
  return power;
}
// From the stored type to the type that arithmetic is done in: float for 16-bit types.
FORMULA float widen(float v) { return v; }
FORMULA double widen(double v) { return v; }
template <class T> struct Stored {
  template <class Real> {{ "static FORMULA" if target == "cuda" else "FORMULA" }} T from(Real v) { return T(v); }
};
// Rounds a result to the stored type T.
template <class T, class Real> FORMULA T narrow(Real v) { return Stored<T>::from(v); }
{% set prefix = "" if target == "cuda" else "__builtin_" %}
{% for ours, theirs in [
    ("magnitude", "fabs"), ("square_root", "sqrt"), ("exponential", "exp"), ("exp_minus_one", "expm1"),
    ("logarithm", "log"), ("hyperbolic_tangent", "tanh"), ("error_function", "erf"),
    ("inverse_tan", "atan"), ("inverse_sinh", "asinh"), ("rounded_down", "floor"), ("rounded_up", "ceil")] %}
FORMULA float {{ ours }}(float v) { return {{ prefix }}{{ theirs }}f(v); }
FORMULA double {{ ours }}(double v) { return {{ prefix }}{{ theirs }}(v); }
{% endfor %}
{% for ours, theirs in ("raised", "pow"), ("truncated_mod", "fmod") %}
FORMULA float {{ ours }}(float a, float b) { return {{ prefix }}{{ theirs }}f(a, b); }
FORMULA double {{ ours }}(double a, double b) { return {{ prefix }}{{ theirs }}(a, b); }
{% endfor %}
{% if target == "cuda" %}
FORMULA double inverse_sqrt(double v) { return rsqrt(v); }
{% else %}
FORMULA double inverse_sqrt(double v) { return 1 / __builtin_sqrt(v); }
template <class To, class From> FORMULA To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
{% endif %}
template <class Real> FORMULA bool is_finite(Real v) { return v - v == 0; }

// The range of the normal numbers. Adding a value under LARGE to any other can't overflow, even 2^20 times over.
template <class Real> struct Range { static constexpr Real SMALLEST = 0x1p-126f, LARGE = 0x1p80f, LARGEST = 0x1.fffffep127f; };
template <> struct Range<double> { static constexpr double SMALLEST = 0x1p-1022, LARGE = 0x1p940, LARGEST = 0x1.fffffffffffffp1023; };
