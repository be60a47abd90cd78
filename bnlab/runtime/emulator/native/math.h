// CUDA's mathematical functions and intrinsics. The fast approximations (__expf) are exact here.
#define EMU_UNARY(name)                                                   \
  inline float name##f(float x) { return __builtin_##name##f(x); }        \
  inline float name(float x) { return __builtin_##name##f(x); }           \
  inline double name(double x) { return __builtin_##name(x); }            \
  template <class T, class = decltype(T() % 1)> double name(T x) { return __builtin_##name(x); }
#define EMU_BINARY(name)                                                               \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }         \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }            \
  inline double name(double x, double y) { return __builtin_##name(x, y); }            \
  template <class A, class B> auto name(A x, B y) -> decltype(x * 1.0 * y) { return __builtin_##name(x, y); }

// In a namespace, or the compiler would take them for the C library's, which the builtins call.
namespace emu::math {
EMU_UNARY(sqrt) EMU_UNARY(cbrt) EMU_UNARY(fabs) EMU_UNARY(exp) EMU_UNARY(exp2) EMU_UNARY(expm1)
EMU_UNARY(log) EMU_UNARY(log2) EMU_UNARY(log10) EMU_UNARY(log1p) EMU_UNARY(erf) EMU_UNARY(erfc)
EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos) EMU_UNARY(atan)
EMU_UNARY(sinh) EMU_UNARY(cosh) EMU_UNARY(tanh) EMU_UNARY(asinh) EMU_UNARY(acosh) EMU_UNARY(atanh)
EMU_UNARY(floor) EMU_UNARY(ceil) EMU_UNARY(trunc) EMU_UNARY(round) EMU_UNARY(rint) EMU_UNARY(nearbyint)
EMU_UNARY(lgamma) EMU_UNARY(tgamma)
EMU_BINARY(pow) EMU_BINARY(fmin) EMU_BINARY(fmax) EMU_BINARY(fmod) EMU_BINARY(copysign) EMU_BINARY(fdim)
EMU_BINARY(atan2) EMU_BINARY(hypot) EMU_BINARY(remainder) EMU_BINARY(nextafter)

#define EMU_REAL(T, suffix)                                                    \
  inline T fma(T a, T b, T c) { return __builtin_fma##suffix(a, b, c); }       \
  inline T rsqrt(T x) { return T(1 / __builtin_sqrt(x)); }                     \
  inline T ldexp(T x, int n) { return __builtin_ldexp##suffix(x, n); }         \
  inline T abs(T x) { return fabs(x); }                                        \
  inline T min(T a, T b) { return a < b || b != b ? a : b; }                   \
  inline T max(T a, T b) { return a > b || b != b ? a : b; }                   \
  inline bool isnan(T x) { return x != x; }                                    \
  inline bool isinf(T x) { return __builtin_isinf(x); }                        \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }                  \
  inline bool signbit(T x) { return __builtin_signbit(x); }
EMU_REAL(float, f) EMU_REAL(double, )
inline float fmaf(float a, float b, float c) { return fma(a, b, c); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline float ldexpf(float x, int n) { return ldexp(x, n); }
inline float exp10f(float x) { return powf(10, x); }
inline float fdividef(float a, float b) { return a / b; }
inline float nanf(const char*) { return __builtin_nanf(""); }
inline double nan(const char*) { return __builtin_nan(""); }
inline void sincosf(float x, float* s, float* c) { *s = sinf(x), *c = cosf(x); }

// Exactly CUDA's overloads, so that a call that is ambiguous there is ambiguous here.
#define EMU_ORDER(R, A, B)                                     \
  inline R min(A a, B b) { return (R)a < (R)b ? a : b; }       \
  inline R max(A a, B b) { return (R)a > (R)b ? a : b; }
#define EMU_INTEGER(T)                                                                         \
  EMU_ORDER(T, T, T) EMU_ORDER(unsigned T, unsigned T, unsigned T)                             \
  EMU_ORDER(unsigned T, T, unsigned T) EMU_ORDER(unsigned T, unsigned T, T)                    \
  inline T abs(T x) { return x < 0 ? -x : x; }
EMU_INTEGER(int) EMU_INTEGER(long) EMU_INTEGER(long long)
inline double min(float a, double b) { return min(double(a), b); }
inline double min(double a, float b) { return min(a, double(b)); }
inline double max(float a, double b) { return max(double(a), b); }
inline double max(double a, float b) { return max(a, double(b)); }
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llabs(long long x) { return abs(x); }

// Keeps the compiler from fusing an operation that CUDA promises to round by itself.
template <class T> EMU_INLINE T rounded(T x) {
  volatile T kept = x;
  return kept;
}
#define EMU_ROUNDED(T, p)                                           \
  inline T __##p##add_rn(T a, T b) { return rounded(a) + rounded(b); } \
  inline T __##p##sub_rn(T a, T b) { return rounded(a) - rounded(b); } \
  inline T __##p##mul_rn(T a, T b) { return rounded(a * b); }       \
  inline T __##p##div_rn(T a, T b) { return a / b; }                \
  inline T __##p##rcp_rn(T x) { return 1 / x; }                     \
  inline T __##p##sqrt_rn(T x) { return sqrt(x); }
EMU_ROUNDED(float, f) EMU_ROUNDED(double, d)
inline float __fmaf_rn(float a, float b, float c) { return fma(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __frsqrt_rn(float x) { return rsqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }

inline float __int_as_float(int x) { return bits<float>(x); }
inline float __uint_as_float(unsigned x) { return bits<float>(x); }
inline int __float_as_int(float x) { return bits<int>(x); }
inline unsigned __float_as_uint(float x) { return bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return bits<double>(x); }
inline long long __double_as_longlong(double x) { return bits<long long>(x); }
inline int __double2hiint(double x) { return bits<long long>(x) >> 32; }
inline int __double2loint(double x) { return bits<int>(x); }
inline double __hiloint2double(int high, int low) { return bits<double>(u64(high) << 32 | unsigned(low)); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __ll2float_rn(long long x) { return x; }
inline float __double2float_rn(double x) { return x; }
inline int __float2int_rz(float x) { return x != x ? 0 : int(min(max(x, -2147483648.0), 2147483647.0)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }

inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __umulhi(unsigned a, unsigned b) { return u64(a) * b >> 32; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(u64 x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
}  // namespace emu::math
using namespace emu::math;
