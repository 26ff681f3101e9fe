// TVM writes a kernel's launcher against the CUDA runtime. This file gives it the few calls that it makes, on top of
// the driver alone, so that a module runs beside a PyTorch of any CUDA release. It also stands in for tvm-ffi's C++
// headers, which take seconds to parse.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

namespace tk {

// ---- What link.py adds to each module.
struct Image {
  int capability;  // of machine code; 0 marks the PTX, which comes last
  const char* code;
};
extern const Image IMAGES[];  // newest card first
extern const char KERNEL_NAME[];
extern const int COMPILER_VERSION;  // counted as the driver counts: 12060 is CUDA 12.6

// ---- Errors. One is raised in tvm-ffi, and `Raised` then unwinds to the module's entry point.
struct Raised {};

template <typename... Values>
[[noreturn]] void fail(const char* format, Values... values) {
  char message[512];
  snprintf(message, sizeof message, format, values...);
  TVMFFIErrorSetRaisedFromCStr("CUDAError", message);
  throw Raised();
}

// ---- The driver. It is opened at the first launch, so a machine that has none can still link and load a module.
inline void* driver_symbol(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) fail("there is no NVIDIA driver: %s", dlerror());
  void* symbol = dlsym(library, name);
  if (!symbol) fail("the NVIDIA driver is too old to have %s: kernels need one for CUDA 12.0 or later", name);
  return symbol;
}

// In two steps, so that cuda.h's own macros first add a function's version to its name.
#define TK_QUOTED(name) #name
#define TK_DRIVER(function)                                                                                  \
  ([] {                                                                                                      \
    static const auto found = reinterpret_cast<decltype(&function)>(tk::driver_symbol(TK_QUOTED(function))); \
    return found;                                                                                            \
  }())

inline const char* describe(CUresult error) {
  const char* text = nullptr;
  TK_DRIVER(cuGetErrorString)(error, &text);
  return text ? text : "unknown CUDA error";
}

inline void check(CUresult error) {
  if (error != CUDA_SUCCESS) fail("CUDA driver: %s", describe(error));
}

// Machine code runs on every driver of its compiler's major release. PTX needs the compiler's minor release too.
inline void check_driver(const Image& image) {
  int present, needed = image.capability ? COMPILER_VERSION / 1000 * 1000 : COMPILER_VERSION;
  check(TK_DRIVER(cuDriverGetVersion)(&present));
  if (present >= needed) return;
  fail("the NVIDIA driver is too old: it supports CUDA %d.%d, and this module needs a driver for CUDA %d.%d or later%s. "
       "Update the driver, or build the module again on this machine",
       present / 1000, present % 1000 / 10, needed / 1000, needed % 1000 / 10,
       needed == 12000 ? " (release 525)" : needed == 13000 ? " (release 580)" : "");
}

// ---- Devices. The module is loaded on each at its first launch there.
constexpr int MOST_DEVICES = 128;  // PyTorch numbers devices with a signed byte
constexpr int ATTRIBUTES = 16;     // more than the largest CUfunction_attribute that a launcher sets

struct Device {
  bool loaded;
  CUdevice handle;
  CUcontext primary;
  CUkernel kernel;
  int multiprocessors;
  int attributes[ATTRIBUTES];  // the values that the kernel has been given
};

inline int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value;
  check(TK_DRIVER(cuDeviceGetAttribute)(&value, attribute, device));
  return value;
}

// Machine code serves the later cards of its own major capability. For any other card the driver compiles the PTX.
inline const Image& image_for(CUdevice device) {
  int major = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  int minor = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const Image* image = IMAGES;
  while (image->capability && (image->capability / 10 != major || image->capability % 10 > minor)) ++image;
  return *image;
}

// A library's kernel, unlike a module's function, can be launched in every context of the device.
inline void load(Device& device, int ordinal) {
  check(TK_DRIVER(cuInit)(0));
  check(TK_DRIVER(cuDeviceGet)(&device.handle, ordinal));
  const Image& image = image_for(device.handle);
  check_driver(image);
  check(TK_DRIVER(cuDevicePrimaryCtxRetain)(&device.primary, device.handle));
  CUlibrary library;
  check(TK_DRIVER(cuLibraryLoadData)(&library, image.code, nullptr, nullptr, 0, nullptr, nullptr, 0));
  check(TK_DRIVER(cuLibraryGetKernel)(&device.kernel, library, KERNEL_NAME));
  device.multiprocessors = attribute_of(device.handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

inline Device& device_at(int ordinal) {
  static Device devices[MOST_DEVICES];
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  if (ordinal < 0 || ordinal >= MOST_DEVICES) fail("there is no CUDA device %d", ordinal);
  Device& device = devices[ordinal];
  if (__atomic_load_n(&device.loaded, __ATOMIC_ACQUIRE)) return device;
  struct Held {
    Held() { pthread_mutex_lock(&loading); }
    ~Held() { pthread_mutex_unlock(&loading); }
  } held;
  if (!device.loaded) load(device, ordinal);
  __atomic_store_n(&device.loaded, true, __ATOMIC_RELEASE);
  return device;
}

inline thread_local int launching_on;  // the ordinal that this thread's CUDADeviceGuard was given

template <typename... Rest>
CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, int rank, void* data, Rest... rest) {
  // Only a result can be unaligned, and the kernel then does not use its map.
  data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) / 16 * 16);
  return TK_DRIVER(cuTensorMapEncodeTiled)(map, type, rank, data, rest...);
}

inline CUresult error_string(CUresult error, const char** text) { return *text = describe(error), CUDA_SUCCESS; }

struct Discarded {
  const Discarded& operator<<(const char*) const { return *this; }
};

}  // namespace tk

extern "C" inline int tk_multiprocessors() { return tk::device_at(tk::launching_on).multiprocessors; }
#define cuTensorMapEncodeTiled tk::encode_tensor_map
#define cuGetErrorString tk::error_string

// ---- In place of tvm-ffi's C++ headers.
#define TVM_FFI_SAFE_CALL_BEGIN() try {
#define TVM_FFI_SAFE_CALL_END() \
  }                             \
  catch (tk::Raised) { return -1; }
// Only the encoding of tensor maps makes such checks. The driver repeats them.
#define TVM_FFI_CHECK(condition, kind) tk::Discarded()

namespace tvm::ffi {
// Makes the tensors' device current for the length of a launch. A fresh thread has no current context at all.
class CUDADeviceGuard {
 public:
  explicit CUDADeviceGuard(int ordinal) {
    const tk::Device& device = tk::device_at(ordinal);
    tk::launching_on = ordinal;
    CUdevice current;
    pushed_ = TK_DRIVER(cuCtxGetDevice)(&current) != CUDA_SUCCESS || current != device.handle;
    if (pushed_) tk::check(TK_DRIVER(cuCtxPushCurrent)(device.primary));
  }
  ~CUDADeviceGuard() {
    CUcontext popped;
    if (pushed_) TK_DRIVER(cuCtxPopCurrent)(&popped);
  }

 private:
  bool pushed_;
};
}  // namespace tvm::ffi

// ---- In place of the CUDA runtime.
struct half;  // the launcher only points to it
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using cudaError_t = CUresult;
using cudaStream_t = CUstream;
constexpr auto cudaSuccess = CUDA_SUCCESS;
constexpr auto cudaErrorCudartUnloading = CUDA_ERROR_DEINITIALIZED;
constexpr auto cudaFuncAttributeMaxDynamicSharedMemorySize = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
constexpr auto cudaFuncAttributeNonPortableClusterSizeAllowed = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
constexpr auto cudaLaunchAttributeClusterDimension = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
constexpr auto cudaLaunchAttributeProgrammaticStreamSerialization =
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct cudaLaunchAttribute {  // the driver's, but for the name of a field
  CUlaunchAttributeID id;
  CUlaunchAttributeValue val;
};
static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute) &&
              __builtin_offsetof(cudaLaunchAttribute, val) == __builtin_offsetof(CUlaunchAttribute, value));
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  unsigned dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t error) { return tk::describe(error); }
inline void cudaGetLastError() {}  // the driver keeps no last error to clear
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = tk::launching_on, cudaSuccess; }

// The launcher sets its attributes before every launch, always to the same values. The driver hears of each once.
template <typename Stub>
cudaError_t cudaFuncSetAttribute(Stub, CUfunction_attribute attribute, int value) {
  tk::Device& device = tk::device_at(tk::launching_on);
  if (__atomic_load_n(&device.attributes[attribute], __ATOMIC_ACQUIRE) == value) return cudaSuccess;
  CUresult error = TK_DRIVER(cuKernelSetAttribute)(attribute, value, device.kernel, device.handle);
  if (error == CUDA_SUCCESS) __atomic_store_n(&device.attributes[attribute], value, __ATOMIC_RELEASE);
  return error;
}

template <typename Stub, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Stub, Arguments... arguments) {
  const auto &grid = config->gridDim, &block = config->blockDim;
  CUlaunchConfig launch = {grid.x, grid.y, grid.z, block.x, block.y, block.z, config->dynamicSmemBytes, config->stream,
                           reinterpret_cast<CUlaunchAttribute*>(config->attrs), config->numAttrs};
  void* addresses[] = {&arguments..., nullptr};
  auto kernel = reinterpret_cast<CUfunction>(tk::device_at(tk::launching_on).kernel);
  return TK_DRIVER(cuLaunchKernelEx)(&launch, kernel, addresses, nullptr);
}
