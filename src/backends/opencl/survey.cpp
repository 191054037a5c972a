#include "backends/opencl/survey.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "base/report.h"

namespace quern::opencl {
namespace {

// Of cl_khr_integer_dot_product, which older headers lack.
constexpr cl_device_info kPackedDotAcceleration = 0x1075;
using DotAcceleration = std::array<cl_bool, 6>;  // the first is for signed bytes

struct Properties {
  cl_device_id id;

  std::string text(cl_device_info what) const {
    return query_text(api().clGetDeviceInfo, id, what);
  }
  template <typename Answer>
  Answer value(cl_device_info what) const {
    return query_value<Answer>(api().clGetDeviceInfo, id, what);
  }
  bool has(std::string_view extension) const {
    return (" " + text(CL_DEVICE_EXTENSIONS) + " ").find(fmt::format(" {} ", extension)) !=
           std::string::npos;
  }
};

/// The language is OpenCL C 1.2, unless subgroups or dot products need a later one.
std::string language_options(const Properties& device) {
  if (device.text(CL_DEVICE_VERSION) >= "OpenCL 3") {
    const bool subgroups = device.value<cl_uint>(CL_DEVICE_MAX_NUM_SUB_GROUPS) > 0;
    if (subgroups) return "-cl-std=CL3.0 -DUSE_SUBGROUPS";
    if (device.has("cl_khr_integer_dot_product")) return "-cl-std=CL3.0";
  }
  if (device.has("cl_khr_subgroups") && device.text(CL_DEVICE_OPENCL_C_VERSION) >= "OpenCL C 2") {
    return "-cl-std=CL2.0 -DUSE_SUBGROUPS";
  }
  return device.has("cl_intel_subgroups") ? "-cl-std=CL1.2 -DUSE_SUBGROUPS" : "-cl-std=CL1.2";
}

void find_dot_products(const Properties& device, Hardware& hardware) {
  const auto nvidia_capability =
      std::pair(device.value<cl_uint>(CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV),
                device.value<cl_uint>(CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV));
  if (device.has("cl_nv_compiler_options") && nvidia_capability >= std::pair(6U, 1U)) {
    hardware.options += " -DUSE_PTX_DOT";
    hardware.limits.integer_dots = true;
  } else if (device.has("cl_arm_integer_dot_product_int8")) {
    hardware.options += " -DUSE_ARM_DOT";
    hardware.limits.integer_dots = true;
  } else if (device.has("cl_khr_integer_dot_product")) {
    hardware.options += " -DUSE_KHR_DOT";
    hardware.limits.integer_dots = device.value<DotAcceleration>(kPackedDotAcceleration)[0] != 0;
  }
}

Hardware describe(const Properties& device) {
  const auto type = device.value<cl_device_type>(CL_DEVICE_TYPE);
  const auto memory = device.value<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
  Hardware hardware = {
      .id = device.id,
      // A simulator claims every type.
      .is_gpu = (type & CL_DEVICE_TYPE_GPU) != 0 && (type & CL_DEVICE_TYPE_CPU) == 0,
      .description = fmt::format("{}, {}", device.text(CL_DEVICE_NAME), format_bytes(memory)),
      .driver = fmt::format("{}\n{}\n{}\n{}\n", device.text(CL_DEVICE_VENDOR),
                            device.text(CL_DEVICE_NAME), device.text(CL_DEVICE_VERSION),
                            device.text(CL_DRIVER_VERSION)),
      .options = language_options(device) + (device.has("cl_khr_fp16") ? " -DUSE_FP16" : ""),
      .limits = {
          .group_threads = static_cast<int>(device.value<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE)),
          .local_bytes = static_cast<int64_t>(device.value<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE)),
          .buffer_bytes =
              static_cast<int64_t>(device.value<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE)),
          .memory = memory,
          .processors = static_cast<int>(device.value<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS)),
          .own_memory = device.value<cl_bool>(CL_DEVICE_HOST_UNIFIED_MEMORY) == CL_FALSE}};
  if ((type & CL_DEVICE_TYPE_GPU) != 0) hardware.options += " -DUSE_UNROLLING";
  find_dot_products(device, hardware);
  return hardware;
}

/// Empty if the device has all that the kernels need.
std::string_view lack_of(const Properties& device) {
  if (device.text(CL_DEVICE_OPENCL_C_VERSION) < "OpenCL C 1.2") return "OpenCL C 1.2";
  if (device.value<cl_bool>(CL_DEVICE_AVAILABLE) == CL_FALSE) return "a working driver";
  if (device.value<cl_bool>(CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "a compiler";
  if (device.value<cl_bool>(CL_DEVICE_ENDIAN_LITTLE) == CL_FALSE) return "little-endian memory";
  if (device.text(CL_DEVICE_PROFILE) != "FULL_PROFILE" && !device.has("cles_khr_int64")) {
    return "64-bit integers";
  }
  return {};
}

/// What one of the clGet…IDs functions lists.
template <typename Id, typename List, typename... Arguments>
std::vector<Id> list_of(List list, Arguments... arguments) {
  cl_uint count = 0;
  if (list(arguments..., 0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Id> ids(count);
  return list(arguments..., count, ids.data(), nullptr) == CL_SUCCESS ? ids : std::vector<Id>();
}

Survey look_for_devices() {
  if (!api().obstacle.empty()) return {.obstacle = api().obstacle};
  Survey found = {.obstacle =
                      "the OpenCL loader finds no platform; install the GPU's OpenCL driver"};
  for (cl_platform_id platform : list_of<cl_platform_id>(api().clGetPlatformIDs)) {
    found.obstacle = "no OpenCL platform has a device";
    for (cl_device_id id :
         list_of<cl_device_id>(api().clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL)) {
      Hardware hardware = describe({id});
      if (const std::string_view lack = lack_of({id}); lack.empty()) {
        hardware.place = static_cast<int>(found.devices.size());
        found.devices.push_back(std::move(hardware));
      } else if (hardware.is_gpu) {
        found.gpu_obstacle = fmt::format("{} lacks {}", hardware.description, lack);
      }
    }
  }
  if (!found.devices.empty() || !found.gpu_obstacle.empty()) found.obstacle.clear();
  std::ranges::sort(found.devices, std::greater(), [](const Hardware& each) {
    return std::tuple(each.is_gpu, each.limits.own_memory, each.limits.memory, -each.place);
  });
  return found;
}

}  // namespace

const Survey& survey() {
  static const Survey once = look_for_devices();
  return once;
}

}  // namespace quern::opencl
