// CUDA's mathematical functions and intrinsics. The fast approximations (__expf) are exact here.
#define EMU_UNARY(name)                                                   \
  EMU_INLINE float name##f(float x) { return __builtin_##name##f(x); }        \
  EMU_INLINE float name(float x) { return __builtin_##name##f(x); }           \
  EMU_INLINE double name(double x) { return __builtin_##name(x); }
#define EMU_BINARY(name)                                                               \
  EMU_INLINE float name##f(float x, float y) { return __builtin_##name##f(x, y); }         \
  EMU_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }            \
  EMU_INLINE double name(double x, double y) { return __builtin_##name(x, y); }

// In a namespace, or the compiler would take them for the C library's, which the builtins call.
namespace emu::math {
#ifndef EMU_HOSTED  // or the C library has declared these
EMU_UNARY(sqrt) EMU_UNARY(cbrt) EMU_UNARY(fabs) EMU_UNARY(exp) EMU_UNARY(exp2) EMU_UNARY(expm1)
EMU_UNARY(log) EMU_UNARY(log2) EMU_UNARY(log10) EMU_UNARY(log1p) EMU_UNARY(erf) EMU_UNARY(erfc)
EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos) EMU_UNARY(atan)
EMU_UNARY(sinh) EMU_UNARY(cosh) EMU_UNARY(tanh) EMU_UNARY(asinh) EMU_UNARY(acosh) EMU_UNARY(atanh)
EMU_UNARY(floor) EMU_UNARY(ceil) EMU_UNARY(trunc) EMU_UNARY(round) EMU_UNARY(rint) EMU_UNARY(nearbyint)
EMU_UNARY(lgamma) EMU_UNARY(tgamma) EMU_UNARY(logb)
EMU_BINARY(pow) EMU_BINARY(fmin) EMU_BINARY(fmax) EMU_BINARY(fmod) EMU_BINARY(copysign) EMU_BINARY(fdim)
EMU_BINARY(atan2) EMU_BINARY(hypot) EMU_BINARY(remainder) EMU_BINARY(nextafter)

// CUDA raises to a whole power by squaring, in the base's own precision.
template <class T> T emu_whole_power(T base, int n) {
  T result = 1;
  for (unsigned rest = n < 0 ? -n : n; rest; rest /= 2, base *= base)
    if (rest % 2) result *= base;
  return n < 0 ? 1 / result : result;
}

#define EMU_LIBRARY(T, f, F)                                                            \
  EMU_INLINE T fma##f(T a, T b, T c) { return __builtin_fma##F(a, b, c); }              \
  EMU_INLINE T ldexp##f(T x, int n) { return __builtin_ldexp##F(x, n); }                \
  EMU_INLINE T scalbn##f(T x, int n) { return __builtin_ldexp##F(x, n); }               \
  EMU_INLINE T frexp##f(T x, int* n) { return __builtin_frexp##F(x, n); }               \
  EMU_INLINE T modf##f(T x, T* whole) { return __builtin_modf##F(x, whole); }           \
  EMU_INLINE int ilogb##f(T x) { return __builtin_ilogb##F(x); }                        \
  EMU_INLINE long lrint##f(T x) { return __builtin_lrint##F(x); }                       \
  EMU_INLINE long lround##f(T x) { return __builtin_lround##F(x); }                     \
  EMU_INLINE long long llrint##f(T x) { return __builtin_llrint##F(x); }                \
  EMU_INLINE long long llround##f(T x) { return __builtin_llround##F(x); }
EMU_LIBRARY(float, f, f) EMU_LIBRARY(float, , f) EMU_LIBRARY(double, , )
#define EMU_REAL(T)                                                \
  EMU_INLINE T pow(T x, int n) { return emu_whole_power(x, n); }       \
  EMU_INLINE T abs(T x) { return fabs(x); }                        \
  EMU_INLINE int isnan(T x) { return x != x; }                     \
  EMU_INLINE int isinf(T x) { return __builtin_isinf(x) != 0; }    \
  EMU_INLINE int isfinite(T x) { return __builtin_isfinite(x); }   \
  EMU_INLINE int signbit(T x) { return __builtin_signbit(x) != 0; }
EMU_REAL(float) EMU_REAL(double)
#define EMU_ABS(name, T) EMU_INLINE T name(T x) { return x < 0 ? -x : x; }
EMU_ABS(abs, int) EMU_ABS(abs, long) EMU_ABS(abs, long long) EMU_ABS(labs, long) EMU_ABS(llabs, long long)
EMU_INLINE float nanf(const char*) { return __builtin_nanf(""); }
EMU_INLINE double nan(const char*) { return __builtin_nan(""); }
#else  // glibc declares these names, and defines none of them
#define __expf emu_expf
#define __exp10f emu_exp10f
#define __logf emu_logf
#define __log2f emu_log2f
#define __log10f emu_log10f
#define __sinf emu_sinf
#define __cosf emu_cosf
#define __sincosf emu_sincosf
#define __tanf emu_tanf
#define __tanhf emu_tanhf
#define __powf emu_powf
#endif

// Some C libraries have these too. A template gives way to theirs.
#define EMU_SPARE template <int = 0> EMU_INLINE
#define EMU_EXTENSIONS(T, f)                                        \
  EMU_SPARE T rsqrt##f(T x) { return T(1 / __builtin_sqrt(x)); }    \
  EMU_SPARE T exp10##f(T x) { return pow(T(10), x); }               \
  EMU_SPARE void sincos##f(T x, T* s, T* c) { *s = sin(x), *c = cos(x); }
EMU_EXTENSIONS(float, f) EMU_EXTENSIONS(float, ) EMU_EXTENSIONS(double, )
EMU_INLINE float fdividef(float a, float b) { return a / b; }

// Exactly CUDA's overloads, so that a call that is ambiguous there is ambiguous here.
#define EMU_ORDER(R, A, B)                                     \
  EMU_INLINE R min(A a, B b) { return (R)a < (R)b ? a : b; }       \
  EMU_INLINE R max(A a, B b) { return (R)a > (R)b ? a : b; }
#define EMU_INTEGER(T)                                                                         \
  EMU_ORDER(T, T, T) EMU_ORDER(unsigned T, unsigned T, unsigned T)                             \
  EMU_ORDER(unsigned T, T, unsigned T) EMU_ORDER(unsigned T, unsigned T, T)
EMU_INTEGER(int) EMU_INTEGER(long) EMU_INTEGER(long long)
#define EMU_REAL_ORDER(T)                                           \
  EMU_INLINE T min(T a, T b) { return a < b || b != b ? a : b; }    \
  EMU_INLINE T max(T a, T b) { return a > b || b != b ? a : b; }
EMU_REAL_ORDER(float) EMU_REAL_ORDER(double)
EMU_INLINE double min(float a, double b) { return min(double(a), b); }
EMU_INLINE double min(double a, float b) { return min(a, double(b)); }
EMU_INLINE double max(float a, double b) { return max(double(a), b); }
EMU_INLINE double max(double a, float b) { return max(a, double(b)); }
EMU_INLINE unsigned umin(unsigned a, unsigned b) { return min(a, b); }
EMU_INLINE unsigned umax(unsigned a, unsigned b) { return max(a, b); }

// Keeps the compiler from fusing an operation that CUDA promises to round by itself.
template <class T> EMU_INLINE T emu_rounded(T x) {
  volatile T kept = x;
  return kept;
}
#define EMU_ROUNDED(T, p)                                           \
  EMU_INLINE T __##p##add_rn(T a, T b) { return emu_rounded(a) + emu_rounded(b); } \
  EMU_INLINE T __##p##sub_rn(T a, T b) { return emu_rounded(a) - emu_rounded(b); } \
  EMU_INLINE T __##p##mul_rn(T a, T b) { return emu_rounded(a * b); }       \
  EMU_INLINE T __##p##div_rn(T a, T b) { return a / b; }                \
  EMU_INLINE T __##p##rcp_rn(T x) { return 1 / x; }                     \
  EMU_INLINE T __##p##sqrt_rn(T x) { return sqrt(x); }
EMU_ROUNDED(float, f) EMU_ROUNDED(double, d)
EMU_INLINE float __fmaf_rn(float a, float b, float c) { return fma(a, b, c); }
EMU_INLINE double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
EMU_INLINE float __frsqrt_rn(float x) { return rsqrt(x); }
EMU_INLINE float __fdividef(float a, float b) { return a / b; }
EMU_INLINE float __expf(float x) { return expf(x); }
EMU_INLINE float __logf(float x) { return logf(x); }
EMU_INLINE float __log2f(float x) { return log2f(x); }
EMU_INLINE float __sinf(float x) { return sinf(x); }
EMU_INLINE float __cosf(float x) { return cosf(x); }
EMU_INLINE float __powf(float x, float y) { return powf(x, y); }
EMU_INLINE float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }

EMU_INLINE float __int_as_float(int x) { return bits<float>(x); }
EMU_INLINE float __uint_as_float(unsigned x) { return bits<float>(x); }
EMU_INLINE int __float_as_int(float x) { return bits<int>(x); }
EMU_INLINE unsigned __float_as_uint(float x) { return bits<unsigned>(x); }
EMU_INLINE double __longlong_as_double(long long x) { return bits<double>(x); }
EMU_INLINE long long __double_as_longlong(double x) { return bits<long long>(x); }
EMU_INLINE int __double2hiint(double x) { return bits<long long>(x) >> 32; }
EMU_INLINE int __double2loint(double x) { return bits<int>(x); }
EMU_INLINE double __hiloint2double(int high, int low) { return bits<double>(u64(high) << 32 | unsigned(low)); }
EMU_INLINE float __int2float_rn(int x) { return x; }
EMU_INLINE float __uint2float_rn(unsigned x) { return x; }
EMU_INLINE float __ll2float_rn(long long x) { return x; }
EMU_INLINE float __double2float_rn(double x) { return x; }
// Unlike a cast, which C++ leaves undefined outside the type's range, these clamp.
template <class T> EMU_INLINE T emu_clamped(double x) {
  const T high = T(-1) < 0 ? T(~0ull >> (65 - 8 * sizeof(T))) : T(-1), low = ~high;
  // NaN becomes 0, or the sign bit alone in 64 bits.
  return x != x ? T(u64(sizeof(T) == 8) << 63) : x <= double(low) ? low : x >= double(high) ? high : T(x);
}
#define EMU_TO_INTEGER(From, name, T)                                        \
  EMU_INLINE T __##From##2##name##_rz(From x) { return emu_clamped<T>(x); }          \
  EMU_INLINE T __##From##2##name##_rn(From x) { return emu_clamped<T>(rint(x)); }    \
  EMU_INLINE T __##From##2##name##_rd(From x) { return emu_clamped<T>(floor(x)); }   \
  EMU_INLINE T __##From##2##name##_ru(From x) { return emu_clamped<T>(ceil(x)); }
EMU_TO_INTEGER(float, int, int) EMU_TO_INTEGER(float, uint, unsigned)
EMU_TO_INTEGER(float, ll, long long) EMU_TO_INTEGER(float, ull, u64)

EMU_INLINE unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
EMU_INLINE unsigned __umulhi(unsigned a, unsigned b) { return u64(a) * b >> 32; }
EMU_INLINE int __mulhi(int a, int b) { return (long long)a * b >> 32; }
EMU_INLINE u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
EMU_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
EMU_INLINE int __popcll(u64 x) { return __builtin_popcountll(x); }
EMU_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
EMU_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
EMU_INLINE int __ffs(int x) { return __builtin_ffs(x); }
EMU_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
}  // namespace emu::math
using namespace emu::math;
