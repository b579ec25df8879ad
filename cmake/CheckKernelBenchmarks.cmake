# cmake -DROOT=FOLDER -DPROGRAM=bench_kernels -P CheckKernelBenchmarks.cmake
# Runs the benchmarks once on tiny shapes, and fails if a kernel has none. A kernel is a struct with
# a member `cpu()`.
cmake_minimum_required(VERSION 3.25)
execute_process(COMMAND ${PROGRAM} --model tiny --dtype bf16 --benchmark_min_time=0.0001
                OUTPUT_VARIABLE results COMMAND_ERROR_IS_FATAL ANY)
file(GLOB headers ${ROOT}/core/*.h ${ROOT}/kernels/*.h)
foreach(header IN LISTS headers)
  file(STRINGS ${header} lines REGEX "^struct |^  void cpu\\(\\)" ENCODING UTF-8)
  foreach(line IN LISTS lines)
    if(line MATCHES "^struct ([A-Za-z0-9]+)")
      set(kernel ${CMAKE_MATCH_1})
    elseif(NOT results MATCHES "\n${kernel}/")
      message(SEND_ERROR "${kernel}, in ${header}, needs a case in bench_kernels, in tools/bench/.")
    endif()
  endforeach()
endforeach()
if(NOT DEFINED kernel)
  message(FATAL_ERROR "No kernel was found under ${ROOT}.")
endif()
