// Has the compiler spell out a kernel's parameters, so that typedefs, macros and templates need no parser.
// Plain C++ that NVRTC accepts too. signature.py decodes the numbers.
// No name is one letter long: NVRTC reads this with the user's -D macros, such as N and T, defined.
struct CUstream_st;
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct float2; struct float3; struct float4; struct double2; struct double3; struct double4;
struct int2; struct int3; struct int4; struct uint2; struct uint3; struct uint4;

namespace bnlab {
typedef decltype(sizeof(0)) Code;
template <Code... Codes_> struct Codes {};

// NumPy's letter for the kind of number, and its size. 'V' is anything else; 'E' is bfloat16, and 'S' a stream.
template <char Kind, Code Size> struct Is { static const Code code = Kind | Size << 8; };
template <class Type_, bool = __is_enum(Type_)> struct Number : Is<'V', 0> {};
template <class Type_> struct Number<Type_, true> : Is<'i', sizeof(Type_)> {};
#define BNLAB_NUMBER(Type_, kind, size) template <> struct Number<Type_> : Is<kind, size> {};
#define BNLAB_INTEGER(Type_) BNLAB_NUMBER(signed Type_, 'i', sizeof(Type_)) BNLAB_NUMBER(unsigned Type_, 'u', sizeof(Type_))
#define BNLAB_VECTORS(Type_, kind, size) \
  BNLAB_NUMBER(Type_##2, kind, size) BNLAB_NUMBER(Type_##3, kind, size) BNLAB_NUMBER(Type_##4, kind, size)
BNLAB_INTEGER(char) BNLAB_INTEGER(short) BNLAB_INTEGER(int) BNLAB_INTEGER(long) BNLAB_INTEGER(long long)
BNLAB_NUMBER(char, 'i', 1) BNLAB_NUMBER(bool, 'b', 1) BNLAB_NUMBER(float, 'f', 4) BNLAB_NUMBER(double, 'f', 8)
BNLAB_NUMBER(__half, 'f', 2) BNLAB_NUMBER(__half2, 'f', 2)
BNLAB_NUMBER(__nv_bfloat16, 'E', 2) BNLAB_NUMBER(__nv_bfloat162, 'E', 2)
BNLAB_NUMBER(CUstream_st, 'S', 0)
BNLAB_VECTORS(float, 'f', 4) BNLAB_VECTORS(double, 'f', 8) BNLAB_VECTORS(int, 'i', 4) BNLAB_VECTORS(uint, 'u', 4)
template <class Type_, Code Count_> struct Number<Type_[Count_], false> : Number<Type_> {};

// Bit 16: a pointer. Bit 17: to const. From bit 18: the size of a value.
template <class Type_> struct Parameter { static const Code code = Number<Type_>::code | sizeof(Type_) << 18; };
template <class Type_> struct Parameter<Type_*> { static const Code code = Number<Type_>::code | 1 << 16; };
template <class Type_> struct Parameter<const Type_*> { static const Code code = Number<Type_>::code | 3 << 16; };
template <class Type_> struct Parameter<volatile Type_*> : Parameter<Type_*> {};
template <class Type_> struct Parameter<const volatile Type_*> : Parameter<const Type_*> {};

template <class Kernel> struct Signature;
template <class... Types_> struct Signature<void (*)(Types_...)> { typedef Codes<Parameter<Types_>::code...> type; };
}  // namespace bnlab
