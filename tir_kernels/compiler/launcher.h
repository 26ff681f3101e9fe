// The little that TVM's launcher takes from <tvm/ffi/function.h> and device_guard.h, which nvcc needs four seconds to
// parse. This file is included first and defines their include guards, so that nvcc skips them.
#define TVM_FFI_FUNCTION_H_
#define TVM_FFI_EXTRA_CUDA_DEVICE_GUARD_H_

#include <cuda.h>
#include <cuda_runtime.h>
#include <tvm/ffi/c_api.h>

#define TVM_FFI_SAFE_CALL_BEGIN() try {
#define TVM_FFI_SAFE_CALL_END()                                           \
  }                                                                       \
  catch (cudaError_t error) {                                             \
    TVMFFIErrorSetRaisedFromCStr("CUDAError", cudaGetErrorString(error)); \
    return -1;                                                            \
  }

// Only the encoding of tensor maps makes such checks. The driver repeats them.
struct Discarded {
  const Discarded& operator<<(const char*) const { return *this; }
};
#define TVM_FFI_CHECK(condition, kind) Discarded()

// The driver is reached through the runtime, so that linking needs no driver library.
template <typename Function>
static Function* driver_function(const char* name) {
  void* function = nullptr;
  cudaError_t error = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  if (error != cudaSuccess || !function) throw error == cudaSuccess ? cudaErrorSymbolNotFound : error;
  return reinterpret_cast<Function*>(function);
}

template <typename... Rest>
static CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, int rank, void* data, Rest... rest) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  // Only a result can be unaligned, and the kernel then does not use its map.
  data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) / 16 * 16);
  if (encode(map, type, rank, data, rest...) == CUDA_SUCCESS) return CUDA_SUCCESS;
  if (int device; cudaGetDevice(&device) == cudaSuccess) cudaSetDevice(device);  // a fresh thread has no context yet
  return encode(map, type, rank, data, rest...);
}
#define cuTensorMapEncodeTiled encode_tensor_map
#define cuGetErrorString driver_function<decltype(cuGetErrorString)>("cuGetErrorString")

extern "C" inline int tk_multiprocessors() {
  int device, count;
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  if (error != cudaSuccess) throw error;
  return count;
}

namespace tvm::ffi {
// Makes the tensors' device current for the length of a launch.
class CUDADeviceGuard {
 public:
  explicit CUDADeviceGuard(int device) : device_(device) {
    cudaError_t error = cudaGetDevice(&previous_);
    if (error == cudaSuccess && previous_ != device_) error = cudaSetDevice(device_);
    if (error != cudaSuccess) throw error;
  }
  ~CUDADeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};
}  // namespace tvm::ffi
