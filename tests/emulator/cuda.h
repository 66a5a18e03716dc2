// Stands in for the header of the CUDA driver.
#pragma once

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): the vendor's names.
enum CUresult : uint8_t { CUDA_SUCCESS, CUDA_ERROR_NOT_FOUND };
using CUdeviceptr = uintptr_t;

// Declared for its type. Nothing links to the driver, so nothing defines it.
CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address);
// NOLINTEND(readability-identifier-naming)
