rondo_library(PUBLIC_HEADERS buffer.h dtype.h eager.h error.h host_memory.h log.h module.h
                             parameter.h tensor.h this_pass.h value.h)
target_link_libraries(rondo_core PRIVATE hwy::hwy nlohmann_json::nlohmann_json TBB::tbb
                                         Threads::Threads PkgConfig::HWLOC ${CMAKE_DL_LIBS})
target_include_directories(rondo_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
if(RONDO_CUDA)
  target_link_libraries(rondo_core PRIVATE CUDA::cudart)
endif()
target_compile_definitions(rondo_core PUBLIC $<BUILD_INTERFACE:RONDO_CUDA=$<BOOL:${RONDO_CUDA}>>)

include(GNUInstallDirs)
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(plugin.cpp PROPERTIES
                            COMPILE_DEFINITIONS RONDO_LIBRARIES_FROM_PROGRAMS="${libraries}")
