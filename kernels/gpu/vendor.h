// Everything in gpu/ that depends on the vendor or the chip. The rest is one source, which also
// compiles against the test emulator's stand-in for the runtime header.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/cuda/cuda_kernels.h"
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

// Null if the driver lacks it. Linking to the driver would keep the program from starting without
// one.
template <typename Function>
Function* DriverFunction(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

// REQUIRES: this thread has used the device, which gives it the context that the driver needs.
inline std::optional<int64_t> BytesToEndOfAllocation(const void* device) {
  static auto* const range = DriverFunction<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  const auto address = reinterpret_cast<CUdeviceptr>(device);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (range == nullptr || range(&base, &bytes, address) != CUDA_SUCCESS) return std::nullopt;
  return static_cast<int64_t>(base + bytes - address);
}

// Empty if the kernels are built for this chip.
inline std::string WhyUnsupported(const DeviceProperties& chip) {
  return chip.major >= 8 ? "" : "it needs compute capability 8.0 or later";
}

// The GEMM kernels that go between the shared small-M one and the shared portable one.
inline void AddVendorGemms(Backend& backend, const DeviceProperties& chip) {
  cuda::AddCublasLtKernels(backend, chip.major);
  if (chip.major != 9) return;
  auto& hopper = backend.kernels<GemmArgs>().emplace_back("hopper-wgmma", cuda::HopperGemm,
                                                          cuda::SuitsHopperGemm);
  hopper.accumulator = Accumulator::kNarrowPer128;
  hopper.scales_natively = true;
  hopper.only_if_named = true;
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

// To two bf16 or fp16, the first in the low half. A NaN stays one, of any bits.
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

BS_DEVICE uint32_t MultiplyBf16Pairs(uint32_t a, uint32_t b) {
#ifdef BLOCKSCALE_EMULATOR
  return emulator::MultiplyBf16Pairs(a, b);
#else
  uint32_t product = 0;  // Adding -0 changes nothing, and sm_80 has no plain multiply.
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
#endif
}

// sums[16 x 8] += a[16 x 16] * transpose(b[8 x 16]), in bf16 pairs spread over 32 lanes, all of
// which call it. Lane 4g + t holds pairs t and t + 4 of b's line g, and of a's lines g and g + 8 as
// {g, g + 8, g, g + 8}; and columns 2t and 2t + 1 of the sums' rows g and g + 8.
BS_DEVICE void MultiplyAdd16x8x16(const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                                  float (&sums)[4]) {
#ifdef BLOCKSCALE_EMULATOR
  emulator::MultiplyAdd16x8x16({a[0], a[1], a[2], a[3], b_low, b_high}, sums);
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
#endif
}

#endif

}  // namespace blockscale::gpu
