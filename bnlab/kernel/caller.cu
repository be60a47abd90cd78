// The `main` that HostFunction appends to a user's file, after signature.h. It is plain CUDA, for both back ends.
// With no argument it prints the codes of the function's parameters. Otherwise it reads a call from the file
// that is named, makes it, and writes the arrays back to that file.
namespace bnlab {
typedef unsigned long long Word;
static FILE* file;

static void must(cudaError_t error) {
  if (error) printf("%s\n", cudaGetErrorString(error)), exit(CUDA_FAILED);
}

static Word word() {
  Word value = 0;
  return fread(&value, sizeof value, 1, file) ? value : 0;
}

template <class T> struct Value {
  alignas(T) char bytes[sizeof(T)];
  Value(char**) { (void)!fread(bytes, sizeof bytes, 1, file); }
  T& get() { return *(T*)bytes; }
};
template <class T> struct Value<T*> {
  T* pointer;
  Value(char** memories) {
    const Word memory = word(), offset = word();
    pointer = memory ? (T*)(memories[memory - 1] + offset) : 0;
  }
  T* get() { return pointer; }
};

template <class R, class... A> int call(R (*function)(A...), const char* path) {
  if (!path) {
    const Code codes[] = {Parameter<std::decay_t<A>>::code..., 0};
    for (const Code* code = codes; *code; code++) printf("\ncode %zu", *code);
    return DONE;
  }
  file = fopen(path, "r+b");
  const Word count = word();
  Word bytes[sizeof...(A) + 1];
  char *host[sizeof...(A) + 1], *device[sizeof...(A) + 1];
  for (Word i = 0; i < count; i++) {
    const Word skew = word();
    host[i] = (char*)malloc((bytes[i] = word()) + 1);
    (void)!fread(host[i], 1, bytes[i], file);
    must(cudaMalloc(&device[i], bytes[i] ? skew + bytes[i] : 1));
    must(cudaMemcpy(device[i] += bytes[i] ? skew : 0, host[i], bytes[i], cudaMemcpyHostToDevice));
  }
  struct Call {  // braces read the values in order
    Call(R (*function)(A...), Value<std::decay_t<A>>... values) { function(values.get()...); }
  };
  Call{function, Value<std::decay_t<A>>(device)...};
#ifndef __BNLAB_EMULATOR__  // which says more about a launch that failed, as the program ends
  must(cudaGetLastError());
#endif
  must(cudaDeviceSynchronize());
  rewind(file);
  for (Word i = 0; i < count; i++) {
    must(cudaMemcpy(host[i], device[i], bytes[i], cudaMemcpyDeviceToHost));
    fwrite(host[i], 1, bytes[i], file);
  }
  return fclose(file) ? 1 : DONE;
}
}  // namespace bnlab
