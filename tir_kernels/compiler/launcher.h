// The little that TVM's launcher takes from <tvm/ffi/function.h> and device_guard.h, which nvcc needs four seconds to
// parse. This file is included first and defines their include guards, so that nvcc skips them.
#define TVM_FFI_FUNCTION_H_
#define TVM_FFI_EXTRA_CUDA_DEVICE_GUARD_H_

#include <cuda_runtime.h>
#include <tvm/ffi/c_api.h>

#define TVM_FFI_SAFE_CALL_BEGIN() try {
#define TVM_FFI_SAFE_CALL_END()                                           \
  }                                                                       \
  catch (cudaError_t error) {                                             \
    TVMFFIErrorSetRaisedFromCStr("CUDAError", cudaGetErrorString(error)); \
    return -1;                                                            \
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
