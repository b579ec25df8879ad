rondo_library(PUBLIC_HEADERS pipeline.h runtime.h)
target_link_libraries(rondo_runtime PUBLIC rondo_core rondo_kernels rondo_optim)
