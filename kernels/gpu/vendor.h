// Everything in gpu/ that depends on the vendor or the chip. The rest is one source, which also
// compiles against the test emulator's stand-in for the runtime header.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string>

#include "kernels/format/recipe.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#if CUDART_VERSION >= 12080
#include <cuda_fp4.h>
#endif
#endif

// The runtime's name for a call, type or constant, such as BS_GPU(Malloc).
#define BS_GPU(name) cuda##name
// Lets a kernel point into its parameters without copying them to local memory.
#define BS_KERNEL_PARAMETER const __grid_constant__

namespace blockscale::gpu {

inline constexpr const char* kVendor = "cuda";
using DeviceProperties = cudaDeviceProp;

inline cudaError_t AllocatePinned(void** memory, size_t bytes) {
  return cudaMallocHost(memory, bytes);
}
inline cudaError_t FreePinned(void* memory) { return cudaFreeHost(memory); }

// Empty if the kernels are built for this chip.
inline std::string WhyUnsupported(const DeviceProperties& chip) {
  return chip.major >= 8 ? "" : "it needs compute capability 8.0 or later";
}

inline bool ScalesNatively(const DeviceProperties& chip, Format format) {
  return format == Format::kFp8Block ? chip.major == 9
                                     : chip.major >= 10 && format != Format::kMxfp4;
}

#if defined(__CUDACC__) || defined(BLOCKSCALE_EMULATOR)

#if defined(BLOCKSCALE_EMULATOR) || __CUDA_ARCH__ >= 890
inline constexpr bool kHardwareFp8 = true;
#else
inline constexpr bool kHardwareFp8 = false;
#endif

#if defined(BLOCKSCALE_EMULATOR) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define BS_HARDWARE_FP4 1
#else
#define BS_HARDWARE_FP4 0
#endif

#define BS_DEVICE __device__ __forceinline__
#ifdef BLOCKSCALE_EMULATOR
#define BS_KEEP_LOOP
#else
#define BS_KEEP_LOOP _Pragma("unroll 1")
#endif

// REQUIRES: every lane of the wave calls it.
template <typename T>
BS_DEVICE T ShuffleXor(T value, int lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFF, value, lane_mask);
}

// The larger of each unsigned 16-bit half.
BS_DEVICE uint32_t MaxOfHalves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

BS_DEVICE uint8_t* DynamicSharedMemory() {
#ifdef BLOCKSCALE_EMULATOR
  return emulator::DynamicSharedMemory();
#else
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<uint8_t*>(dynamic_shared_memory);
#endif
}

BS_DEVICE bool ConvertsInHardware(Element element) {
  if (element == Element::kE2M1) return BS_HARDWARE_FP4 != 0;
  return kHardwareFp8 && (element == Element::kE4M3 || element == Element::kE5M2);
}

// Two codes, the first in the low bits, saturated and rounded to nearest even.
// REQUIRES: ConvertsInHardware(kElement), and neither value is NaN.
template <Element kElement>
BS_DEVICE uint32_t EncodePair([[maybe_unused]] float2 values) {
  if constexpr (kElement == Element::kE2M1) {
#if BS_HARDWARE_FP4
    return __nv_cvt_float2_to_fp4x2(values, __NV_E2M1, cudaRoundNearest);
#endif
  } else if constexpr (kHardwareFp8) {
    return __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE,
                                    kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  }
  return 0;
}

BS_DEVICE float2 WidenFp16Pair(uint32_t bits) {
  __half2_raw pair;
  pair.x = static_cast<uint16_t>(bits);
  pair.y = static_cast<uint16_t>(bits >> 16);
  return __half22float2(pair);
}

// REQUIRES: ConvertsInHardware(kElement). Reads the low two codes.
template <Element kElement>
BS_DEVICE float2 DecodePair([[maybe_unused]] uint32_t codes) {
  if constexpr (kElement == Element::kE2M1) {
#if BS_HARDWARE_FP4
    return __half22float2(__nv_cvt_fp4x2_to_halfraw2(static_cast<uint8_t>(codes), __NV_E2M1));
#endif
  } else if constexpr (kHardwareFp8) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(
        static_cast<uint16_t>(codes), kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2));
  }
  return {};
}

// To two bf16 or fp16, the first in the low half. REQUIRES: neither is NaN.
template <DType kDType>
BS_DEVICE uint32_t NarrowPair(float2 values) {
  if constexpr (kDType == DType::kBf16) {
    const __nv_bfloat162_raw pair = __float22bfloat162_rn(values);
    return pair.x | (uint32_t{pair.y} << 16);
  } else {
    const __half2_raw pair = __float22half2_rn(values);
    return pair.x | (uint32_t{pair.y} << 16);
  }
}

#endif

}  // namespace blockscale::gpu
