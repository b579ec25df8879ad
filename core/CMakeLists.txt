rondo_library(PUBLIC_HEADERS buffer.h dtype.h eager.h error.h host_memory.h log.h module.h
                             parameter.h tensor.h this_pass.h value.h)
target_link_libraries(rondo_core PRIVATE hwy::hwy nlohmann_json::nlohmann_json TBB::tbb
                                         Threads::Threads PkgConfig::HWLOC)
target_include_directories(rondo_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
if(RONDO_CUDA)
  target_link_libraries(rondo_core PRIVATE CUDA::cudart)
endif()
target_compile_definitions(rondo_core PUBLIC $<BUILD_INTERFACE:RONDO_CUDA=$<BOOL:${RONDO_CUDA}>>)
