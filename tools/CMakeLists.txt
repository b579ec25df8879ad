rondo_library(PUBLIC_HEADERS train/c_api.h train/generator.h train/hosts_options.h
                             train/read_options.h train/rows.h train/run_plan.h train/train_on.h
                             train/trainer.h)
target_link_libraries(rondo_tools PUBLIC rondo_models rondo_runtime
                      PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_features(rondo_tools INTERFACE cxx_std_20)
set_source_files_properties(train/c_api.cpp train/hosts.cpp PROPERTIES
                            COMPILE_DEFINITIONS RONDO_VERSION="${PROJECT_VERSION}")
set_source_files_properties(images/codecs.cpp PROPERTIES
                            COMPILE_DEFINITIONS RONDO_IMAGES=$<BOOL:${RONDO_IMAGES}>)
if(RONDO_IMAGES)
  target_link_libraries(rondo_tools PRIVATE JPEG::JPEG PNG::PNG)
endif()

if(RONDO_ARROW)
  add_library(rondo_parquet MODULE parquet/plugin.cpp)
  rondo_expose(rondo_parquet)
  set_target_properties(rondo_parquet PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/rondo)
  if(arrow_files)
    target_include_directories(rondo_parquet SYSTEM PRIVATE ${RONDO_ARROW_ROOT}/include)
    target_link_libraries(rondo_parquet PRIVATE ${arrow_files})
  else()
    target_link_libraries(rondo_parquet PRIVATE Parquet::parquet_shared)
    set_target_properties(rondo_parquet PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  add_dependencies(rondo_tools rondo_parquet)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(rondo ${cli_sources})
rondo_join_sources(rondo)
target_link_libraries(rondo PRIVATE rondo_tools CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json
                                    PkgConfig::YAML)
target_compile_options(rondo PRIVATE -O1)
target_compile_definitions(rondo PRIVATE RONDO_VERSION="${PROJECT_VERSION}")

if(RONDO_TESTS)
  add_executable(bench_schedule bench/schedule.cpp)
  target_link_libraries(bench_schedule PRIVATE rondo_runtime fmt::fmt)
  file(GLOB kernel_cases CONFIGURE_DEPENDS bench/*_cases.cpp)
  add_executable(bench_kernels bench/kernels.cpp bench/roofline.cpp ${kernel_cases})
  target_link_libraries(bench_kernels PRIVATE rondo_tools benchmark::benchmark fmt::fmt hwy::hwy)
  set_source_files_properties(bench/kernels.cpp ${kernel_cases} PROPERTIES COMPILE_OPTIONS -O1)
  add_executable(bench_optimizer bench/optimizer.cpp)
  target_link_libraries(bench_optimizer PRIVATE rondo_optim benchmark::benchmark fmt::fmt)

  # The examples see what users see.
  foreach(example distill finetune resnet transformer)
    add_executable(example_${example} examples/${example}.cpp)
    target_link_libraries(example_${example} PRIVATE Rondo::rondo)
  endforeach()
  add_library(example_manual OBJECT examples/manual.cpp)
  target_include_directories(example_manual PRIVATE $<TARGET_PROPERTY:rondo_shared,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(example_manual PRIVATE -O0 -Wno-unused -Wno-unused-parameter)
  add_library(example_op INTERFACE)
  target_include_directories(example_op INTERFACE examples)
  target_compile_definitions(example_op INTERFACE RONDO_CUDA=$<BOOL:${RONDO_CUDA}>)
  if(RONDO_CUDA)
    target_sources(example_op INTERFACE examples/squared_relu.cu)
    target_link_libraries(example_op INTERFACE CUDA::cudart)
  endif()
  target_link_libraries(example_transformer PRIVATE example_op)
endif()
