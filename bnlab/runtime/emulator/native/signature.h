// Has the compiler spell out a kernel's parameters, so that typedefs, macros and templates need no parser.
// Plain C++ that NVRTC accepts too. signature.py decodes the numbers.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct float2; struct float3; struct float4; struct double2; struct double3; struct double4;
struct int2; struct int3; struct int4; struct uint2; struct uint3; struct uint4;

namespace bnlab {
typedef decltype(sizeof(0)) Code;
template <Code... C> struct Codes {};

// NumPy's letter for the kind of number, and its size. 'V' is anything else; 'E' is bfloat16.
template <char Kind, Code Size> struct Is { static const Code code = Kind | Size << 8; };
template <class T, bool = __is_enum(T)> struct Number : Is<'V', 0> {};
template <class T> struct Number<T, true> : Is<'i', sizeof(T)> {};
#define BNLAB_NUMBER(T, kind, size) template <> struct Number<T> : Is<kind, size> {};
#define BNLAB_INTEGER(T) BNLAB_NUMBER(signed T, 'i', sizeof(T)) BNLAB_NUMBER(unsigned T, 'u', sizeof(T))
#define BNLAB_VECTORS(T, kind, size) \
  BNLAB_NUMBER(T##2, kind, size) BNLAB_NUMBER(T##3, kind, size) BNLAB_NUMBER(T##4, kind, size)
BNLAB_INTEGER(char) BNLAB_INTEGER(short) BNLAB_INTEGER(int) BNLAB_INTEGER(long) BNLAB_INTEGER(long long)
BNLAB_NUMBER(char, 'i', 1) BNLAB_NUMBER(bool, 'b', 1) BNLAB_NUMBER(float, 'f', 4) BNLAB_NUMBER(double, 'f', 8)
BNLAB_NUMBER(__half, 'f', 2) BNLAB_NUMBER(__half2, 'f', 2)
BNLAB_NUMBER(__nv_bfloat16, 'E', 2) BNLAB_NUMBER(__nv_bfloat162, 'E', 2)
BNLAB_VECTORS(float, 'f', 4) BNLAB_VECTORS(double, 'f', 8) BNLAB_VECTORS(int, 'i', 4) BNLAB_VECTORS(uint, 'u', 4)
template <class T, Code N> struct Number<T[N], false> : Number<T> {};

// Bit 16: a pointer. Bit 17: to const. From bit 18: the size of a value.
template <class T> struct Parameter { static const Code code = Number<T>::code | sizeof(T) << 18; };
template <class T> struct Parameter<T*> { static const Code code = Number<T>::code | 1 << 16; };
template <class T> struct Parameter<const T*> { static const Code code = Number<T>::code | 3 << 16; };
template <class T> struct Parameter<volatile T*> : Parameter<T*> {};
template <class T> struct Parameter<const volatile T*> : Parameter<const T*> {};

template <class Kernel> struct Signature;
template <class... A> struct Signature<void (*)(A...)> { typedef Codes<Parameter<A>::code...> type; };
}  // namespace bnlab
