# tools/setup installs all of these but the CUDA toolkit.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(TBB REQUIRED)
find_package(hwy REQUIRED)
find_package(CLI11 REQUIRED)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

# SIMD code is compiled once for each Highway target, so there are only three.
set(hwy_targets "HWY_DISABLED_TARGETS=(~(HWY_BASELINE_TARGETS|HWY_AVX2|HWY_AVX3))")
if(PROJECT_IS_TOP_LEVEL)
  target_compile_definitions(hwy::hwy INTERFACE ${hwy_targets})
else()  # hwy::hwy may be the parent's
  add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:${hwy_targets}>)
endif()

if(RONDO_CURL)
  find_package(CURL REQUIRED)
endif()
if(RONDO_IMAGES)
  find_package(JPEG REQUIRED)
  find_package(PNG 1.6.32 REQUIRED)
  find_package(ZLIB REQUIRED)
endif()
if(RONDO_CUDA)
  find_package(CUDAToolkit 12.4 REQUIRED)
  # Only cuDNN 9 has this header. Set CUDNN_ROOT if it is neither in the toolkit nor the system.
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT
            ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT
               ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)
  if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
    option(RONDO_CUDNN "Convolve on GPUs, with cuDNN" ON)
  elseif(RONDO_CUDNN)
    message(FATAL_ERROR "RONDO_CUDNN is on, but cuDNN 9 was not found. Set CUDNN_ROOT to its folder.")
  endif()
endif()
if(RONDO_TESTS)
  find_package(benchmark 1.7 REQUIRED)
endif()
