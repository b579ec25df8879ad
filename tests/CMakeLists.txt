find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

set(RONDO_SHARED_DIR ${PROJECT_SOURCE_DIR}/../shared CACHE PATH
    "Reference values and data that are kept outside the project")

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(rondo_test_support STATIC ${support_sources})
rondo_expose(rondo_test_support)
rondo_join_sources(rondo_test_support)
target_link_libraries(rondo_test_support PUBLIC rondo_core fmt::fmt nlohmann_json::nlohmann_json
                                                GTest::gmock GTest::gtest_main rapidcheck)

# rondo_test(FOLDER LIBRARY...): one program and one ctest entry for the tests in FOLDER. Cases with
# "cuda" in their name are left to tools/test, which finds them a GPU or the simulator.
function(rondo_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  string(REPLACE "/" "_" name test_${folder})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE rondo_test_support ${ARGN})
  rondo_join_sources(${name})
  # Tests compile faster this way, and their own speed matters little.
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${folder} COMMAND ${name} --gtest_filter=-*cuda* --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES TIMEOUT 900)
endfunction()

set_source_files_properties(support/paths.cpp PROPERTIES COMPILE_DEFINITIONS
  "RONDO_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";RONDO_SHARED_DIR=\"${RONDO_SHARED_DIR}\"")

set_source_files_properties(models/hub_test.cpp PROPERTIES COMPILE_DEFINITIONS
  RONDO_CURL=$<BOOL:${RONDO_CURL}>)
set_source_files_properties(tools/images_test.cpp tools/runs_test.cpp PROPERTIES
  COMPILE_DEFINITIONS RONDO_IMAGES=$<BOOL:${RONDO_IMAGES}>)
set_source_files_properties(tools/formats_test.cpp PROPERTIES COMPILE_DEFINITIONS
  RONDO_ARROW=$<BOOL:${RONDO_ARROW}>)

set_source_files_properties(tools/hosts_test.cpp PROPERTIES COMPILE_DEFINITIONS
  RONDO_MPI=$<BOOL:${RONDO_MPI}>)

set(ptxas "")
if(RONDO_CUDA AND CUDAToolkit_VERSION_MAJOR GREATER_EQUAL 13)
  set(ptxas ${CUDAToolkit_BIN_DIR}/ptxas)
endif()
set_source_files_properties(tools/counts_test.cpp PROPERTIES COMPILE_DEFINITIONS
  RONDO_PTXAS="${ptxas}")

rondo_test(core)
rondo_test(kernels rondo_kernels example_op hwy::hwy)
rondo_test(optim rondo_runtime hwy::hwy)
rondo_test(runtime rondo_runtime)
rondo_test(models rondo_models)
rondo_test(tools rondo_tools ZLIB::ZLIB)
add_dependencies(test_tools rondo)
# It is as long as all the others, so it runs in two halves, and first.
add_test(NAME tools_rest COMMAND test_tools --gtest_filter=-*cuda* --gtest_brief=1)
set_tests_properties(tools tools_rest PROPERTIES COST 100 TIMEOUT 900 ENVIRONMENT GTEST_TOTAL_SHARDS=2)
set_property(TEST tools APPEND PROPERTY ENVIRONMENT GTEST_SHARD_INDEX=0)
set_property(TEST tools_rest APPEND PROPERTY ENVIRONMENT GTEST_SHARD_INDEX=1)
add_test(NAME example_distill COMMAND example_distill cpu:0,1)
add_test(NAME example_finetune COMMAND example_finetune
         ${CMAKE_CURRENT_SOURCE_DIR}/fixtures/models/qwen3_yarn ${PROJECT_BINARY_DIR}/example_model
         cpu:0,1)
add_test(NAME example_resnet COMMAND example_resnet cpu:0,1)
add_test(NAME example_transformer COMMAND example_transformer cpu:0,1)
add_test(NAME bench_kernels
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DPROGRAM=$<TARGET_FILE:bench_kernels>
          -P ${PROJECT_SOURCE_DIR}/cmake/CheckKernelBenchmarks.cmake)
add_test(NAME bench_optimizer COMMAND bench_optimizer --parameters=100000 --threads=2)
find_package(Python3 3.10 REQUIRED)
if(NOT RONDO_SANITIZE)  # a sanitizer must be linked into the program too
  add_test(NAME example_ctypes COMMAND Python3::Interpreter -B
           ${PROJECT_SOURCE_DIR}/tools/examples/finetune.py $<TARGET_FILE:rondo_shared>
           ${CMAKE_CURRENT_SOURCE_DIR}/fixtures/models/qwen3_yarn
           ${PROJECT_BINARY_DIR}/example_ctypes_model cpu)
  if(RONDO_INSTALL)
    add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/outside/check ${PROJECT_BINARY_DIR})
    set_tests_properties(install PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
  endif()
endif()
add_test(NAME compare COMMAND Python3::Interpreter -B
         ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py $<TARGET_FILE_DIR:rondo>)
if(RONDO_CUDA)
  add_test(NAME gpu_check COMMAND Python3::Interpreter -B
           ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check_test.py $<TARGET_FILE_DIR:rondo>)
endif()

get_property(public_headers GLOBAL PROPERTY RONDO_PUBLIC_HEADERS)
list(JOIN public_headers "," public_headers)
add_custom_target(check_public_headers ALL VERBATIM
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DHEADERS=${public_headers}
          -P ${PROJECT_SOURCE_DIR}/cmake/CheckPublicHeaders.cmake)
