// What TVM's device code takes from cuda.h and libcu++, neither of which NVRTC has.
struct alignas(64) CUtensorMap {
  unsigned long long opaque[16];
};

namespace cuda::std {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;

template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <class A, class B> struct is_same { static constexpr bool value = is_same_v<A, B>; };

// TVM brings these names into scope, and does not use them.
template <class> struct is_integral;
template <class> struct is_signed;
template <class> struct is_unsigned;
template <class> struct is_floating_point;
template <bool, class> struct enable_if;
template <bool, class, class> struct conditional;
}  // namespace cuda::std

// A pointer into shared memory, as the 32-bit address that the hardware takes. nvcc keeps such pointers in 32 bits by
// itself. NVRTC widens each offset to 64, after which its constant part no longer becomes the instruction's immediate:
// two or three more instructions for every access.
template <class T> struct SharedPointer {
  unsigned address;

  __device__ __forceinline__ SharedPointer(void* pointer) : address(__cvta_generic_to_shared(pointer)) {}
  __device__ __forceinline__ T* operator+(unsigned index) const {
    return static_cast<T*>(__cvta_shared_to_generic(address + index * unsigned(sizeof(T))));
  }
  __device__ __forceinline__ T& operator[](unsigned index) const { return *(*this + index); }
  template <class U> __device__ __forceinline__ operator U*() const { return reinterpret_cast<U*>(*this + 0); }
};
