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

// A pointer into shared memory, as the 32-bit address that the hardware takes. pointers.py says why.
template <class T> struct SharedPointer {
  unsigned address;

  __device__ __forceinline__ SharedPointer(void* pointer) : address(__cvta_generic_to_shared(pointer)) {}
  // The compiler cannot see through the new address, so it leaves a constant that is added later on its own.
  __device__ __forceinline__ SharedPointer from(unsigned index) const {
    SharedPointer moved = *this;
    moved.address += index * unsigned(sizeof(T));
    asm("" : "+r"(moved.address));
    return moved;
  }
  __device__ __forceinline__ T* operator+(unsigned index) const {
    return static_cast<T*>(__cvta_shared_to_generic(address + index * unsigned(sizeof(T))));
  }
  __device__ __forceinline__ T& operator[](unsigned index) const { return *(*this + index); }
  template <class U> __device__ __forceinline__ operator U*() const { return reinterpret_cast<U*>(*this + 0); }
};
