template <class V> FORMULA V multiply_add(V a, V b, V sum) {
#ifdef __FMA__  // by name, since GCC avoids it in running sums on some processors
  if constexpr (LANES<V> == 8) asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return a * b + sum;
#endif
}
