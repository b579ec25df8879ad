rondo_library(PUBLIC_HEADERS batching.h future.h graph.h outputs.h pipeline.h plan.h run_options.h
                             runtime.h timing.h)
target_link_libraries(rondo_runtime PUBLIC rondo_core rondo_kernels rondo_optim)
target_link_libraries(rondo_runtime PRIVATE nlohmann_json::nlohmann_json)
if(RONDO_CUDA)
  # NVTX is headers only, and loads a profiler's library at run time.
  target_link_libraries(rondo_runtime PRIVATE CUDA::toolkit ${CMAKE_DL_LIBS})
endif()

# NCCL and MPI are loaded by a run on several hosts, so nothing links them.
set(nccl_definitions RONDO_NCCL=0)
if(RONDO_CUDA AND RONDO_NCCL)
  get_filename_component(nccl_folder ${NCCL_LIBRARY} DIRECTORY)
  set(nccl_definitions RONDO_NCCL=1 RONDO_NCCL_DIR="${nccl_folder}")
  set_source_files_properties(cuda/nccl_link.cpp PROPERTIES
                              COMPILE_OPTIONS "-idirafter;${NCCL_INCLUDE_DIR}")
  target_link_libraries(rondo_runtime PRIVATE CUDA::cudart)
endif()
set_source_files_properties(cuda/nccl_link.cpp hosts/link.cpp PROPERTIES
                            COMPILE_DEFINITIONS "${nccl_definitions}")

set(mpi_name "")
set(mpi_folder "")
if(RONDO_MPI)
  set(mpi_library ${MPI_CXX_LIBRARIES})
  list(FILTER mpi_library INCLUDE REGEX "/libmpi[^/]*\\.so")
  list(POP_BACK mpi_library mpi_file)
  file(REAL_PATH ${mpi_file} mpi_file)
  get_filename_component(mpi_folder ${mpi_file} DIRECTORY)
  string(REGEX MATCH "libmpi[^/]*\\.so(\\.[0-9]+)?" mpi_name ${mpi_file})
  add_library(rondo_mpi MODULE mpi/plugin.cpp)
  rondo_expose(rondo_mpi)
  target_include_directories(rondo_mpi SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(rondo_mpi PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
  set_target_properties(rondo_mpi PROPERTIES CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/rondo)
  add_dependencies(rondo_runtime rondo_mpi)
endif()
set_source_files_properties(hosts/launcher.cpp PROPERTIES COMPILE_DEFINITIONS
                            "RONDO_MPI_LIBRARY=\"${mpi_name}\";RONDO_MPI_DIR=\"${mpi_folder}\"")
